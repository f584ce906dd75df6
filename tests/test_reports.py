"""Results as DICOM and FHIR."""

import io
import json
import re

import numpy as np
import pypdfium2
import pytest
from fhir.resources.R4B.bundle import Bundle
from highdicom import sr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import dcmread

from dicoms import NAME, STUDY, dicom, tool
from generated import b_scan, encoded, fundus, volume
from handmade import label, manifest_of
from maculens.bundle.manifest import Manifest
from maculens.documents.secondary_capture import secondary_capture
from maculens.documents.study_files import study_files
from maculens.visits import Visits

SICK = fundus(spot=(0.31, 0.69))
SOURCES = {
    "photograph": dicom(SICK, ImageLaterality="L"),
    "no_laterality": dicom(fundus()),
    "volume": dicom(volume(".....xx....."), ImageLaterality="R"),
    "ungradable": dicom(np.asarray(SICK) // 8, ImageLaterality="R"),
}


def report(client, data):
    response = client.post("/v1/analyze", content=data, headers={"accept": "application/dicom"})
    assert response.headers["content-type"] == "application/dicom"
    return response.content


def capture(analyzer, data):
    return secondary_capture(visit_of(analyzer, data).images[0]).data


def visit_of(analyzer, *files):
    visits = Visits(analyzer, pictures=True)
    return visits.read([*map(visits.file, files)])


def validation_errors(data, folder):
    (folder / "result.dcm").write_bytes(data)
    said = tool("dciodvfy", folder / "result.dcm", check=False).stderr.decode(errors="replace")
    assert re.search("Comprehensive3DSR|SCImage|EncapsulatedPDF", said)
    return [line for line in said.splitlines() if "Error" in line]


@pytest.mark.parametrize("kind", SOURCES)
def test_reports_and_overlays_are_valid(client, analyzer, tmp_path, kind):
    assert validation_errors(report(client, SOURCES[kind]), tmp_path) == []
    assert validation_errors(capture(analyzer, SOURCES[kind]), tmp_path) == []


def test_the_report_holds_coded_findings(client, analyzer):
    data = SOURCES["photograph"]
    document = sr.srread(io.BytesIO(report(client, data)))
    groups = {g.tracking_identifier: g for g in document.content.get_image_measurement_groups()}
    summary, amd = (
        {e.name.value: e.value.value for e in groups[n].get_qualitative_evaluations()}
        for n in ("summary", "amd")
    )
    assert (summary["diagnosis"], summary["referral"], amd["presence"]) == (
        "amd",
        "373066001",
        "52101004",
    )
    expected = analyzer.analyze(data).classes["amd"].probability
    assert groups["amd"].get_measurements()[0].value == pytest.approx(100 * expected)
    assert groups["amd"].finding_sites[0].laterality.meaning == "Left"


def test_a_studys_files_are_valid(analyzer, tmp_path):
    visit = visit_of(analyzer, *SOURCES.values(), SOURCES["photograph"][:-99])
    files = study_files(visit, [image.header for image in visit.images], final=True)
    assert [validation_errors(file.data, tmp_path) for file in files] == [[]] * 4
    assert len({dcmread(io.BytesIO(file.data)).SeriesNumber for file in files}) == 4


@pytest.mark.parametrize(("kind", "found"), [("photograph", 1), ("no_laterality", 0)])
def test_a_query_for_a_finding_matches_only_an_eye_that_has_it(client, kind, found):
    content = sr.srread(io.BytesIO(report(client, SOURCES[kind]))).content
    amd = sr.CodedConcept("amd", "99MACULENS", "Shown")
    assert len(content.get_image_measurement_groups(finding_type=amd)) == found


def test_format_1_bundles_lose_their_two_wrong_codes():
    def coded(value):
        return label(code={"scheme": "SCT", "value": value})

    words = {
        "exclusive": False,
        "classes": {"dr": coded("4855003")},
        "lesions": {"drusen": coded("247154004")},
    }
    findings = Manifest.model_validate_json(
        json.dumps(manifest_of("fundus", vocabulary=words))
    ).vocabulary.findings
    assert (findings["dr"].code, findings["drusen"].code.value) == (None, "247153005")


def study(client, accept, **about):
    files = [("left", encoded(SICK)), ("right", encoded(fundus())), ("right", b"text")]
    reply = client.post("/v1/analyze/study", files=files, data=about, headers={"accept": accept})
    assert reply.headers["content-type"] == accept
    return reply


def pages(reply):
    with pypdfium2.PdfDocument(reply.content) as document:
        return [" ".join(page.get_textpage().get_text_range().split()) for page in document]


@pytest.mark.parametrize(("with_photograph", "warned"), [(False, True), (True, False)])
def test_a_report_says_when_an_eye_is_cleared_on_single_b_scans(client, with_photograph, warned):
    files = [("left", encoded(image)) for image in [b_scan(), *[fundus()] * with_photograph]]
    reply = client.post("/v1/analyze/study", files=files, headers={"accept": "application/pdf"})
    verdict = client.post("/v1/analyze/study", files=files).json()["referral"]["sentence"]
    for text in (" ".join(pages(reply)[0].split()), verdict):
        assert ("does not show the rest of the macula" in text) is warned


def test_every_document_says_the_same_sentence(client, tmp_path):
    sentence = study(client, "application/json").json()["referral"]["sentence"]
    assert sentence.startswith("Left eye: shown (probability")
    assert sentence in pages(study(client, "application/pdf"))[0]
    bundle = Bundle.model_validate(study(client, "application/fhir+json").json())
    assert bundle.entry[0].resource.conclusion.startswith(f"Refer. {sentence}")
    structured = study(client, "application/dicom")
    assert sentence.encode() in structured.content
    assert validation_errors(structured.content, tmp_path) == []
    assert structured.headers["content-disposition"].startswith("attachment")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("Łódź Ωμέγα Иванов", "Łódź Ωμέγα Иванов"),
        ("山田 Taro", "?? Taro"),
        ("<b>Ada</b> &amp;", "<b>Ada</b> &amp;"),
    ],
)
def test_the_first_page_stands_alone_and_prints_any_name(client, name, printed):
    first = pages(study(client, "application/pdf", patient_name=name, date="2026-01-31"))[0]
    for words in (
        printed,
        "2026-01-31",
        "Right eye: retake",
        "Left eye: refer",
        "Not read",
        "fundus 1.0.0",
        "research use",
    ):
        assert words in first


def test_an_ungradable_image_is_reported_as_such(client):
    data = report(client, SOURCES["ungradable"])
    assert b"110531" in data
    assert b"Too dark. Retake it." in data
    assert b"52101004" not in data


@pytest.mark.parametrize(
    ("charset", "name"),
    [
        ("ISO_IR 100", NAME),
        ("ISO_IR 144", "Иванов^Пётр"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
    ],
)
def test_results_keep_the_patient_whole(client, analyzer, charset, name):
    data = dicom(
        SICK, SpecificCharacterSet=charset, PatientName=name, IssuerOfPatientID="H1", PatientSex="U"
    )
    for result in (report(client, data), capture(analyzer, data)):
        read = dcmread(io.BytesIO(result))
        assert (read.PatientName, read.PatientID, read.IssuerOfPatientID) == (name, "P-4711", "H1")
        assert (read.StudyInstanceUID, read.AccessionNumber) == (STUDY, "A-0815")


def test_uids_repeat_for_one_source_only(client):
    uids = [
        dcmread(io.BytesIO(report(client, SOURCES[kind]))).SOPInstanceUID
        for kind in ("photograph", "photograph", "no_laterality")
    ]
    assert uids[0] == uids[1] != uids[2]


def test_the_overlay_shows_text_and_the_map(analyzer):
    pixels = dcmread(io.BytesIO(capture(analyzer, SOURCES["photograph"]))).pixel_array.astype(int)
    assert (pixels[:100] > 200).all(2).sum() > 1000
    cyan = pixels[..., 2] - pixels[..., 0] > 40
    assert not cyan[:600, :512].any()
    assert cyan[:800, 512:].sum() > 500


def test_a_plain_jpeg_gets_no_dicom_report(client):
    response = client.post(
        "/v1/analyze", content=encoded(SICK), headers={"accept": "application/dicom"}
    )
    assert (response.status_code, response.json()["code"]) == (406, "no_dicom_report")


def fhir(client, data):
    headers = {"accept": "application/json;q=0.5, application/fhir+json"}
    return Bundle.model_validate(client.post("/v1/analyze", content=data, headers=headers).json())


@pytest.mark.parametrize("kind", SOURCES)
def test_the_fhir_bundle_is_valid_and_names_the_patient(client, kind):
    bundle = fhir(client, SOURCES[kind])
    made = bundle.entry[0].resource
    assert (made.status, made.subject.identifier.value) == ("preliminary", "P-4711")
    assert made.subject.identifier.assigner.display == "Klinik Süd"
    assert made.subject.identifier.system == "urn:maculens:issuer:Klinik%20S%C3%BCd"
    assert made.basedOn[0].identifier.value == "A-0815"
    assert (str(made.effectiveDateTime), len(made.identifier)) == ("2026-01-02", 1)
    assert made.imagingStudy[0].identifier.value == f"urn:oid:{STUDY}"
    assert {r.reference for r in made.result} <= {entry.fullUrl for entry in bundle.entry}


def test_fhir_invents_no_patient(client):
    made, referral, amd, *_ = (entry.resource for entry in fhir(client, encoded(SICK)).entry)
    assert (made.subject, made.basedOn, referral.valueBoolean) == (None, None, True)
    assert (amd.code.coding[0].code, amd.valueCodeableConcept.text) == ("amd", "Present")


@given(
    st.sampled_from(["application/dicom", "application/fhir+json"]),
    st.lists(st.tuples(st.integers(330, 760), st.integers(0, 255)), min_size=1, max_size=3),
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_mutated_header_gives_a_report_or_a_refusal(client, accept, changes):
    mutated = bytearray(SOURCES["photograph"])
    for at, value in changes:
        mutated[at] = value
    response = client.post("/v1/analyze", content=bytes(mutated), headers={"accept": accept})
    assert response.status_code < 500
