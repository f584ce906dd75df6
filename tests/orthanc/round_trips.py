"""Push, pull and the C-STORE bridge, against a real Orthanc. test_in_namespace.py runs these."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from pydicom import dcmread

from dicoms import NAME, STUDY, dicom, related, tool
from generated import fundus, volume
from processes import eventually, listening, serving

ORTHANC, SECRET = "/usr/sbin/Orthanc", "secret"
SICK = np.asarray(fundus(spot=(0.31, 0.69)))
IMAGES = [
    dicom(SICK, ImageLaterality="L"),
    dicom(volume("............"), ImageLaterality="R"),
    dicom(SICK // 8, ImageLaterality="R"),
    dicom(SICK, ImageType=["ORIGINAL", "PRIMARY", "", "FA"]),
]
RESULTS = 5  # a report and an overlay for two images, and a report for the ungradable one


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


def test_the_bridge_carries_c_store_in_and_results_out(
    start_service, orthanc, repository, tmp_path
):
    archive = tmp_path / "archive"
    archive.mkdir()
    for index, image in enumerate(IMAGES):
        (tmp_path / f"{index}.dcm").write_bytes(image)
    tool("storescp", "--version")
    bridge = listening(
        [ORTHANC, repository / "docker" / "bridge" / "orthanc.json"],
        4242,
        BRIDGE_STORAGE=str(tmp_path / "bridge"),
        BRIDGE_SECRET=SECRET,
        BRIDGE_MACULENS_URL="http://127.0.0.1:8000",
        BRIDGE_PAUSE="0.5",
        ARCHIVE_AET="ARCHIVE",
        ARCHIVE_HOST="127.0.0.1",
        ARCHIVE_PORT="11112",
    )
    with bridge, listening(["storescp", "-od", archive, "11112"], 11112):
        # The service is down when the camera sends, so the bridge has to try again.
        tool(
            "storescu", "--required", "-aec", "MACULENS", "127.0.0.1", 4242, *tmp_path.glob("*.dcm")
        )
        with start_service():
            eventually(lambda: len(list(archive.iterdir())) == RESULTS)
            eventually(
                lambda: all(j["State"] == "Success" for j in orthanc.get("/jobs?expand").json())
            )
    stored = {
        (str(d.PatientName), d.StudyInstanceUID, d.Manufacturer)
        for d in map(dcmread, archive.iterdir())
    }
    assert stored == {(NAME, STUDY, "Maculens")}
