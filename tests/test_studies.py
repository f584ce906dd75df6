"""Push and pull against a stand-in PACS that can misbehave. tests/orthanc has a real one."""

import io
import json
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
import pytest
from pydicom import dcmread

from dicoms import STUDY, dataset, dicom, related, saved
from generated import b_scan, fundus

SICK, WELL = np.asarray(fundus(spot=(0.31, 0.69))), np.asarray(fundus())
PICTURES = {"sick": SICK, "well": WELL, "dark": WELL // 8, "scan": b_scan(), "foreign": ~WELL}


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        held = self.server.held
        if self.path.endswith("/metadata"):
            listed = [
                made.group_dataset(8).to_json_dict() | made.group_dataset(0x20).to_json_dict()
                for made in held
            ]
            return self.reply(json.dumps(listed).encode(), "application/dicom+json")
        made = next(made for made in held if self.path.endswith(made.SOPInstanceUID))
        return self.reply(saved(made), "application/dicom")  # bare, as some servers send it

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        boundary = b"\r\n--" + self.headers.get_boundary().encode()
        parts = [part.partition(b"\r\n\r\n")[2] for part in body.split(boundary)]
        results = [dcmread(io.BytesIO(part)) for part in parts if part]
        items = [{"00081155": {"vr": "UI", "Value": [r.SOPInstanceUID]}} for r in results]
        receipt = {"00081199": {"vr": "SQ", "Value": items[: self.server.confirms]}}
        self.reply(json.dumps(receipt).encode(), "application/dicom+json")

    def reply(self, body, content_type):
        self.server.calls.append(self.headers["authorization"])
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == "silence":
            return self.rfile.read(1)  # returns when the client gives up
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def pacs():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.held, server.calls, server.statuses, server.confirms = [], [], [], None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(make_client, pacs):
    url = f"http://127.0.0.1:{pacs.server_port}/dicom-web"
    return lambda **changes: make_client(**{"pacs_url": url, "pacs_attempts": 1, **changes})


def pull(client):
    return client.post(f"/v1/studies/{STUDY}/analyze")


@pytest.mark.parametrize(
    ("images", "left", "right", "reasons"),
    [
        ("well:L well:R", "normal", "normal", []),
        ("well:L sick:L well:R", "amd", "normal", ["disease"]),
        ("dark:L well:L", "normal", "not_imaged", []),
        ("dark:L well:R", "ungradable", "normal", ["ungradable"]),
        ("dark:L scan:L", "normal", "not_imaged", ["ungradable"]),
        ("well:L sick:", "normal", "not_imaged", ["disease"]),
        ("well: dark:", "not_imaged", "not_imaged", ["ungradable"]),
        ("well:L foreign:R", "normal", "not_imaged", []),
        ("foreign:R", "not_imaged", "not_imaged", ["unsupported"]),
    ],
)
def test_a_study_is_answered_for_each_eye(connect, pacs, images, left, right, reasons):
    pairs = [image.split(":") for image in images.split()]
    pacs.held = [dataset(PICTURES[kind], ImageLaterality=side) for kind, side in pairs]
    study = pull(connect()).json()
    eyes = [
        eye["diagnosis"]["label"] if eye["diagnosis"] else eye["status"]
        for eye in study["eyes"].values()
    ]
    assert (eyes, study["referral"]["reasons"]) == ([left, right], reasons)
    assert study["referral"]["required"] is bool(reasons)


def test_a_study_with_a_damaged_instance_is_not_cleared(connect, pacs):
    pacs.held = [dataset(WELL, ImageLaterality="L"), dataset(SICK, PixelData=b"cut.")]
    study = pull(connect()).json()
    assert [instance["outcome"] for instance in study["instances"]] == ["analysed", "failed"]
    assert study["referral"]["required"]


@pytest.mark.parametrize(
    ("statuses", "status", "code"),
    [
        ([404], 404, "study_not_found"),
        ([401], 502, "pacs_failed"),
        ([302], 502, "pacs_failed"),
        ([200, 404], 502, "pacs_failed"),
        (["silence"], 504, "pacs_timeout"),
    ],
)
def test_a_fault_of_the_pacs_is_named(connect, pacs, statuses, status, code):
    pacs.held, pacs.statuses = [dataset(WELL)], statuses[:]
    response = pull(connect(pacs_timeout=0.3 if "silence" in statuses else 30))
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
        ("good skipped own", 200, {"00081199": 3}, 1),
        ("cut good", 202, {"00081199": 1, "00081198": 1}, 1),
        ("cut text", 409, {"00081198": 1, "0008119A": 1}, 0),
    ],
)
def test_the_receipt_lists_each_instance(connect, pacs, kinds, status, counts, stores):
    files = {
        "good": dicom(SICK),
        "skipped": dicom(PICTURES["foreign"]),
        "own": dicom(SICK, Manufacturer="Maculens"),
        "cut": dicom(SICK)[:-999],
        "text": b"text",
    }
    response = connect().post("/dicom-web/studies", **related(*map(files.get, kinds.split())))
    listed = {tag: len(sequence["Value"]) for tag, sequence in response.json().items()}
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
    odd = dicom(
        SICK, PatientID="P-4711" * 20, PatientBirthDate="P-4711", SpecificCharacterSet="ISO_IR 192"
    )
    replies = [
        client.post("/dicom-web/studies", **related(odd, odd[:-999])),
        client.post("/v1/analyze", files={"file": ("P-4711.dcm", odd[:-999])}),
        client.get("/metrics"),
    ]
    assert [reply.status_code for reply in replies] == [202, 422, 200]
    assert not re.search("P-4711|Jürgen|A-0815", caplog.text + "".join(r.text for r in replies))
