"""Push, pull, the watcher and the bridge, against Orthanc. test_in_namespace.py runs these."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from pydicom import dcmread, uid

from dicoms import NAME, STUDY, dataset, dicom, item, related, saved, tool
from generated import fundus, volume
from maculens.pacs.client import PAGE, Pacs
from maculens.settings import Settings
from processes import eventually, listening, serving

ORTHANC, SECRET = "/usr/sbin/Orthanc", "secret"
# pynetdicom installs programs of the same names.
STORESCP, STORESCU = "/usr/bin/storescp", "/usr/bin/storescu"
SETTLE = 2
SICK = np.asarray(fundus(spot=(0.31, 0.69)))
IMAGES = [
    dicom(SICK, ImageLaterality="L"),
    dicom(volume("............"), ImageLaterality="R"),
    dicom(SICK // 8, ImageLaterality="R"),
    dicom(SICK, ImageType=["ORIGINAL", "PRIMARY", "", "FA"]),
]
RESULTS = 3  # the PDF, the structured report, and a picture of the one image with a finding


@pytest.fixture(autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []


@pytest.fixture
def start_service(models):
    return lambda: serving(
        8000,
        "--models",
        models,
        MACULENS_API_KEYS=SECRET,
        MACULENS_PACS_URL="http://127.0.0.1:8042/dicom-web",
        MACULENS_PACS_USERNAME="maculens",
        MACULENS_PACS_PASSWORD=SECRET,
    )


@pytest.fixture
def service(start_service):
    options = {"base_url": "http://127.0.0.1:8000", "headers": {"x-api-key": SECRET}, "timeout": 60}
    with start_service(), httpx2.Client(**options) as client:
        yield client


@pytest.fixture
def orthanc():
    with httpx2.Client(
        base_url="http://127.0.0.1:8042", auth=("maculens", SECRET), timeout=60
    ) as client:
        yield client


@pytest.fixture
def start_orthanc(tmp_path):
    configuration = {
        "StorageDirectory": str(tmp_path),
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "DicomServerEnabled": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"maculens": SECRET},
        "DicomWeb": {
            "Servers": {
                "maculens": {
                    "Url": "http://127.0.0.1:8000/dicom-web/",
                    "HttpHeaders": {"X-API-Key": SECRET},
                }
            }
        },
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(configuration))
    return lambda: listening([ORTHANC, tmp_path / "orthanc.json"], 8042)


def upload(orthanc):
    (study,) = {orthanc.post("/instances", content=i).json()["ParentStudy"] for i in IMAGES}
    return study


def results(orthanc):
    headers = [
        orthanc.get(f"/instances/{i}/simplified-tags").json()
        for i in orthanc.get("/instances").json()
    ]
    return [header for header in headers if header.get("Manufacturer") == "Maculens"]


def test_a_pushed_study_gains_its_results_once(service, start_orthanc, orthanc):
    with start_orthanc():
        study = upload(orthanc)
        for _ in range(2):  # the second push also sends our own results back
            orthanc.post(
                "/dicom-web/servers/maculens/stow", json={"Resources": [study]}
            ).raise_for_status()
            assert (
                sorted(header["Modality"] for header in results(orthanc)) == ["OT"] * 2 + ["SR"] * 3
            )
        assert orthanc.get("/studies").json() == [study]


def test_a_pulled_study_is_stored_only_when_asked(service, start_orthanc, orthanc):
    with start_orthanc():
        upload(orthanc)
        url = f"/v1/studies/{STUDY}/analyze"
        eyes = service.post(url).json()["eyes"]
        assert [eyes[side]["diagnosis"]["label"] for side in "LR"] == ["amd", "normal"]
        assert results(orthanc) == []
        for _ in range(2):
            assert service.post(url, params={"store": True}).json()["eyes"] == eyes
            assert len(results(orthanc)) == RESULTS
        assert service.post("/v1/studies/1.2.3/analyze").status_code == 404


def test_a_search_finds_more_studies_than_a_page_holds(start_orthanc, orthanc):
    studies = {uid.generate_uid() for _ in range(PAGE + 5)}
    settings = Settings(
        pacs_url="http://127.0.0.1:8042/dicom-web", pacs_username="maculens", pacs_password=SECRET
    )
    with start_orthanc(), Pacs(settings) as pacs:
        for study in studies:
            file = dicom(SICK[:8, :8], StudyInstanceUID=study, Modality="OP")
            orthanc.post("/instances", content=file).raise_for_status()
        assert {found.uid for found in pacs.find_studies(["OP"], None)} == studies


def test_a_pacs_killed_midway_loses_and_doubles_nothing(service, start_orthanc, orthanc):
    images = [dicom(SICK) for _ in range(12)]

    def push():
        return service.post("/dicom-web/studies", **related(*images)).status_code

    with ThreadPoolExecutor() as pool:
        with start_orthanc():
            pushed = pool.submit(push)
            eventually(lambda: orthanc.get("/instances").json())
        assert pushed.result() == 502
    assert push() == 502
    with start_orthanc():
        assert push() == 200
        assert len(results(orthanc)) == 2 * len(images)


def morning(folder):
    """Twenty studies. Every fifth patient is ill, and the seventh has a damaged file."""
    well, eyelid = np.asarray(fundus()), item(CodeValue="80243003")
    for number in range(20):
        tags = {"StudyInstanceUID": f"1.2.3.{number}", "PatientID": f"P{number}"}
        photographs = [dataset(well, ImageLaterality=side, Modality="OP", **tags) for side in "RRL"]
        left = dataset(well if number % 5 else SICK, ImageLaterality="L", Modality="OP", **tags)
        if number == 7:
            left.PixelData = left.PixelData[:1000]
        pdf = dataset(
            well, SOPClassUID=uid.EncapsulatedPDFStorage, EncapsulatedDocument=b"%PDF", **tags
        )
        del pdf.PixelData
        outer = dataset(~well, AnatomicRegionSequence=eyelid, Modality="OP", **tags)
        scan = dataset(volume("." * 12), ImageLaterality="R", Modality="OPT", **tags)
        (folder / str(number)).mkdir()
        for index, made in enumerate([*photographs, left, pdf, outer, scan]):
            (folder / str(number) / f"{index}.dcm").write_bytes(saved(made))


def test_a_morning_ends_with_one_current_report_for_each_study(models, repository, tmp_path):
    (archive := tmp_path / "archive").mkdir()
    morning(tmp_path)
    tool(STORESCP, "--version")

    def bridge(secret=SECRET):
        variables = {"BRIDGE_STORAGE": str(tmp_path / "bridge"), "BRIDGE_SECRET": secret}
        return listening(
            [ORTHANC, repository / "docker" / "bridge" / "orthanc.json"], 4242, **variables
        )

    def watcher():
        command = [
            sys.executable,
            "-m",
            "maculens",
            "watch",
            "--models",
            models,
            "--settle",
            SETTLE,
        ]
        return listening(
            [*command, "--metrics-port", 8000],
            8000,
            MACULENS_PACS_URL="http://127.0.0.1:8042/dicom-web",
            MACULENS_PACS_USERNAME="maculens",
            MACULENS_PACS_PASSWORD=SECRET,
            MACULENS_ARCHIVE_AET="ARCHIVE",
            MACULENS_ARCHIVE_HOST="127.0.0.1",
            MACULENS_ARCHIVE_PORT="11112",
        )

    def receiver():
        return listening([STORESCP, "--fork", "-od", archive, 11112], 11112)

    def arrive(numbers):
        files = [path for n in numbers for path in (tmp_path / str(n)).iterdir()]
        tool(STORESCU, "--required", "-aec", "MACULENS", "127.0.0.1", 4242, *files, TCP_NODELAY="1")

    def metric(name):
        lines = httpx2.get("http://127.0.0.1:8000/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"maculens_watch_{name}")
        )

    def fails_again():
        before = metric("failures_total")
        eventually(lambda: metric("failures_total") > before)

    with bridge(), receiver(), watcher():  # each is killed at the end, in the middle of the work
        arrive(range(8))
        eventually(lambda: any(archive.glob("SR*")))
    with watcher():
        fails_again()  # nothing is up
        with bridge("another"):
            arrive(range(8, 12))
            fails_again()
        with bridge():
            arrive(range(12, 16))
            eventually(lambda: metric("waiting_studies") >= 8)
            fails_again()  # the archive is still down
            assert metric("oldest_waiting_seconds") > 0
            with receiver():
                eventually(lambda: len([*archive.glob("SR*")]) >= 16)
                arrive(range(16, 20))
                eventually(
                    lambda: len([*archive.glob("SR*")]) >= 20 and not metric("waiting_studies")
                )
    reports = [*map(dcmread, archive.glob("SR*"))]
    replaced = " ".join(
        str(report.get("PredecessorDocumentsSequence", [""])[0]) for report in reports
    )
    current = [report for report in reports if report.SOPInstanceUID not in replaced]
    said = sorted(
        (int(r.PatientID[1:]), re.search(rb"(Refer|Retake|No referral)\. ", saved(r))[1])
        for r in current
    )
    assert said == [
        (n, b"Retake" if n == 7 else b"No referral" if n % 5 else b"Refer") for n in range(20)
    ]
    assert {(str(d.PatientName), d.Manufacturer) for d in map(dcmread, archive.iterdir())} == {
        (NAME, "Maculens")
    }
    assert len([*archive.glob("PDF*")]) == len(reports)
