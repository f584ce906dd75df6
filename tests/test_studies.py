"""Push and pull against a stand-in PACS that can misbehave. tests/orthanc has a real one."""

import logging
import re
import ssl
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import trustme
from pydicom import config

from archives import archive
from dicoms import STUDY, dataset, dicom, related, saved
from generated import encoded, fundus, volume
from maculens.api.admission import Ticket

SICK, WELL = np.asarray(fundus(spot=(0.31, 0.69))), np.asarray(fundus())


@pytest.fixture
def connect(make_client, pacs):
    return lambda **changes: make_client(**{"pacs_url": pacs.url, "pacs_attempts": 1, **changes})


def pull(client, **query):
    return client.post(f"/v1/studies/{STUDY}/analyze", params=query)


def eyes(left=WELL):
    return [dataset(left, ImageLaterality="L"), dataset(WELL, ImageLaterality="R")]


@pytest.mark.parametrize("maker", [None, "aws"])
@pytest.mark.parametrize(
    ("left", "action"), [(WELL, "none"), (SICK, "refer"), (WELL // 8, "retake")]
)
def test_a_study_is_answered_for_each_eye(connect, pacs, maker, left, action):
    pacs.held, pacs.maker = [dataset(WELL), *eyes(left)], maker
    study = pull(connect()).json()
    assert [study["eyes"][side]["referral"]["action"] for side in "LR"] == [action, "none"]
    assert (study["referral"]["action"], len(study["instances"])) == (action, 3)


def test_a_pull_can_expect_one_eye(connect, pacs):
    pacs.held = eyes()[1:]
    actions = [
        pull(connect(), **query).json()["referral"]["action"] for query in ({}, {"eyes": "R"})
    ]
    assert actions == ["retake", "none"]


def test_a_row_without_its_class_is_fetched_and_read(connect, pacs):
    pacs.held, pacs.lists = eyes(SICK), lambda row: row | {"00080016": {"vr": "UI"}}
    assert pull(connect()).json()["referral"]["action"] == "refer"


def test_another_instance_than_was_asked_for_fails_the_pull(connect, pacs):
    pacs.held = eyes(SICK)
    pacs.gives = lambda _: saved(pacs.held[1])
    assert "another instance" in pull(connect()).json()["detail"]


def test_a_pull_holds_little_more_than_one_volume(connect, pacs):
    pacs.held = [dataset(volume("." * 100).repeat(8, 1).repeat(8, 2)) for _ in range(2)]
    client, files = connect(), {made.SOPInstanceUID: saved(made) for made in pacs.held}
    pacs.gives = lambda made: files[made.SOPInstanceUID]
    pull(client)  # what is imported on first use
    tracemalloc.start()
    assert pull(client).status_code == 200
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * max(map(len, files.values()))


def test_pulled_bytes_count_in_admission(connect, pacs):
    pacs.held, client = [dataset(volume("." * 40))], connect(max_queue_mb=0.1)
    with Ticket(client.app.state.service.workers) as larger_upload:
        larger_upload.hold(10**6)
        assert pull(client).json()["code"] == "overloaded"
    assert pull(client).status_code == 200


@pytest.mark.parametrize("maker", [None, "azure", "google"])
def test_a_stored_study_has_one_report_and_a_picture_for_each_finding(connect, pacs, maker):
    pacs.held, pacs.maker = eyes(SICK), maker
    first, again = (pull(connect(), store=True).json()["stored"] for _ in range(2))
    assert first == again == [made.SOPInstanceUID for made in pacs.held[2:]]
    assert [made.SeriesDescription for made in pacs.held[2:]] == [
        "Maculens image findings, left eye (research use)",
        "Maculens patient report, PDF (research use)",
        "Maculens patient report, structured (research use)",
    ]


@pytest.mark.parametrize("change", [{"PatientID": "P-0815"}, {"PixelData": WELL[::-1].tobytes()}])
def test_a_corrected_study_gets_a_new_report_that_names_the_old(connect, pacs, change):
    pacs.held, pacs.maker = eyes(), "azure"
    old = pull(connect(), store=True).json()["stored"][-1]
    for made in pacs.held[:2]:
        made.update(change)
    assert pull(connect(), store=True).json()["stored"][-1] != old
    assert old in str(pacs.held[-1].PredecessorDocumentsSequence[0])


def test_a_token_file_is_read_at_each_use(connect, pacs, tmp_path):
    pacs.held = eyes()[:1]
    (tmp_path / "token").write_text("old\n")
    client = connect(pacs_token_file=tmp_path / "token")
    pull(client)
    (tmp_path / "token").write_text("new\n")
    pull(client)
    assert pacs.calls == ["Bearer old"] * 2 + ["Bearer new"] * 2


def test_a_busy_pacs_is_passed_on_with_its_time(connect, pacs):
    pacs.statuses = [429]
    reply = pull(connect(pacs_attempts=3))
    assert (reply.status_code, reply.json()["code"], reply.headers["retry-after"]) == (
        503,
        "pacs_busy",
        "77",
    )


def test_a_private_authority_is_trusted_only_when_it_is_named(make_client, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with archive(tls) as pacs:
        pacs.held = eyes()
        assert "MACULENS_PACS_CA" in pull(make_client(pacs_url=pacs.url)).json()["detail"]
        assert pull(make_client(pacs_url=pacs.url, pacs_ca=tmp_path / "ca.pem")).status_code == 200


def test_a_study_with_a_damaged_instance_is_not_cleared(connect, pacs):
    pacs.held = [dataset(WELL, ImageLaterality="L"), dataset(SICK, PixelData=b"cut.")]
    study = pull(connect()).json()
    assert sorted(instance["outcome"] for instance in study["instances"]) == ["analysed", "failed"]
    assert study["referral"]["required"]


@pytest.mark.parametrize(
    ("statuses", "status", "code"),
    [
        ([404, 404], 404, "study_not_found"),
        ([401], 502, "pacs_failed"),
        ([302], 502, "pacs_failed"),
        ([200, 404], 502, "pacs_failed"),
        ([206], 502, "pacs_failed"),
        (["silence"], 504, "pacs_timeout"),
        (["drip"], 504, "pacs_timeout"),
    ],
)
def test_a_fault_of_the_pacs_is_named(connect, pacs, statuses, status, code):
    pacs.held, pacs.statuses = [dataset(WELL)], statuses[:]
    response = pull(connect(pacs_timeout=0.1 if status == 504 else 30))
    assert (response.status_code, response.json()["code"], len(pacs.calls)) == (
        status,
        code,
        len(statuses),
    )


@pytest.mark.parametrize(("failures", "status"), [(1, 200), (5, 502)])
def test_retries_are_bounded_and_carry_the_credentials(connect, pacs, failures, status):
    pacs.statuses = [503] * failures
    response = connect(pacs_attempts=2, pacs_token="t").post(
        "/dicom-web/studies", **related(dicom(SICK))
    )
    assert (response.status_code, pacs.calls) == (status, ["Bearer t"] * 2)


def test_no_receipt_until_the_pacs_confirms_every_result(connect, pacs):
    pacs.confirms = 1
    assert connect().post("/dicom-web/studies", **related(dicom(SICK))).status_code == 502


@pytest.mark.parametrize(
    ("kinds", "status", "counts", "stores"),
    [
        ("good unread own", 200, {"00081199": 3}, 2),
        ("cut good", 202, {"00081199": 1, "00081198": 1}, 1),
        ("cut text", 409, {"00081198": 1, "0008119A": 1}, 0),
    ],
)
def test_the_receipt_lists_each_instance(connect, pacs, kinds, status, counts, stores):
    files = {
        "good": dicom(SICK),
        "unread": dicom(np.stack([WELL, WELL])),
        "own": dicom(SICK, Manufacturer="Maculens"),
        "cut": dicom(SICK)[:-999],
        "text": b"text",
    }
    response = connect().post("/dicom-web/studies", **related(*map(files.get, kinds.split())))
    receipt = response.json()
    assert receipt.pop("00081190")["Value"] == [f"{pacs.url}/studies/{STUDY}"]
    listed = {tag: len(sequence["Value"]) for tag, sequence in receipt.items()}
    assert (response.status_code, listed, len(pacs.calls)) == (status, counts, stores)


def test_an_instance_of_another_study_fails_in_an_xml_receipt(connect):
    request = related(dicom(SICK))
    request["headers"]["accept"] = "application/dicom+xml"
    response = connect().post("/dicom-web/studies/1.2.3", **request)
    reason = ElementTree.fromstring(response.content).find(".//*[@keyword='FailureReason']/Value")
    assert (response.status_code, reason.text) == (409, str(0xC000))


def test_a_study_uid_cannot_steer_the_request(connect, pacs):
    assert connect().post("/v1/studies/..%3Fx/analyze").status_code == 422
    assert pacs.calls == []


def test_without_a_pacs_nothing_is_acknowledged(client):
    response = client.post("/dicom-web/studies", **related(dicom(SICK)))
    assert (response.status_code, response.json()["code"]) == (501, "pacs_not_configured")


def test_no_patient_data_reaches_logs_metrics_or_errors(connect, caplog):
    caplog.set_level(logging.INFO)
    client = connect()
    with config.disable_value_validation():
        odd = dicom(
            SICK,
            PatientID="P-4711" * 20,
            PatientBirthDate="P-4711",
            SpecificCharacterSet="ISO_IR 192",
        )
    replies = [
        client.post("/dicom-web/studies", **related(odd, odd[:-999])),
        client.post("/v1/analyze", files={"file": ("P-4711.dcm", odd[:-999])}),
        client.get("/metrics"),
    ]
    assert [reply.status_code for reply in replies] == [202, 422, 200]
    assert not re.search("P-4711|Jürgen|A-0815", caplog.text + "".join(r.text for r in replies))


def test_one_file_given_for_both_eyes_clears_nobody(client):
    files = [(side, ("eye.png", encoded(fundus()))) for side in ("right", "left")]
    referral = client.post("/v1/analyze/study", files=files).json()["referral"]
    assert (referral["action"], referral["sentence"][:13]) == ("retake", "The same file")


def test_a_stated_id_is_never_joined_to_another_patients_study(client):
    files = [("file", ("eye", dicom(fundus(), ImageLaterality=side))) for side in "RL"]
    study = client.post("/v1/analyze/study", files=files, data={"patient_id": "OTHER"}).json()
    assert study["patient"] == {"id": "OTHER", "name": None, "birth_date": None}
    assert (study["study_instance_uid"], study["referral"]["action"]) == (None, "retake")
