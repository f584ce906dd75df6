import asyncio
import hashlib
import json
import subprocess
import sys
import threading

import httpx2
import numpy as np
import pytest
from PIL import Image

from generated import encoded, fundus
from maculens.analyzer import HASHED_ASIDE
from maculens.api.app import bare_app
from maculens.api.postman import postman_collection
from maculens.settings import Settings

JPEG = encoded(fundus(spot=(0.31, 0.69)), "JPEG")


def assert_problem(response, status, code):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    return problem["detail"]


def test_form_body_and_python_give_one_answer(client, analyzer):
    expected = analyzer.analyze(JPEG, laterality="L").model_dump(mode="json")
    url = "/v1/analyze?laterality=L"
    form = client.post(url, files={"file": ("eye.txt", JPEG, "text/plain")})
    body = client.post(url, content=JPEG, headers={"content-type": "image/png"})
    assert form.json() == body.json() == expected
    assert (expected["laterality"], expected["diagnosis"]["label"]) == ("L", "amd")


@pytest.mark.parametrize("route", ["/v1/analyze", "/v1/analyze/batch"])
def test_nothing_in_a_form_is_dropped_in_silence(client, route):
    def post(query="", **request):
        return client.post(route + query, **{"files": {"file": JPEG}} | request)

    answer = post(data={"laterality": "L", "maps": "none"}).json()
    answer = answer.get("results", [answer])[0]
    assert (answer["laterality"], answer["classes"]["amd"]["map"]) == ("L", None)
    assert_problem(post(files={"file": JPEG, "files": JPEG}), 422, "malformed_upload")
    assert_problem(post(data={"eye": "L"}), 422, "invalid_option")
    assert_problem(post("?laterality=R", data={"laterality": "L"}), 422, "invalid_option")


@pytest.mark.parametrize(
    ("route", "accept", "status"),
    [
        ("/v1/analyze", "application/pdf", 406),
        ("/v1/analyze", "application/json;q=0", 406),
        ("/v1/analyze", "text/html, */*;q=0.8", 200),
        ("/v1/analyze/batch", "application/fhir+json", 406),
        ("/v1/analyze/study", "text/csv", 406),
    ],
)
def test_a_type_that_a_route_cannot_give_is_refused(client, route, accept, status):
    assert client.post(route, content=JPEG, headers={"accept": accept}).status_code == status


def test_a_form_may_arrive_a_byte_at_a_time(client):
    body = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a:b"\r\n\r\n'
    body += JPEG + b"\r\n--b--"

    async def drip():
        for index in range(len(body)):
            yield body[index : index + 1]

    async def post():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(client.app)) as http:
            headers = {"content-type": "multipart/form-data; boundary=b"}
            return await http.post("http://test/v1/analyze", content=drip(), headers=headers)

    assert asyncio.run(post()).json()["diagnosis"]["label"] == "amd"


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        ({}, 422, "empty_upload"),
        ({"files": {"file": ("a", b"")}}, 422, "empty_upload"),
        ({"files": {"image": JPEG}}, 422, "empty_upload"),
        ({"files": [("file", JPEG), ("file", JPEG)]}, 422, "malformed_upload"),
        (
            {"content": JPEG, "headers": {"content-type": "multipart/form-data"}},
            422,
            "malformed_upload",
        ),
        (
            {"content": JPEG, "headers": {"content-type": "multipart/form-data; boundary=b"}},
            422,
            "malformed_upload",
        ),
        ({"content": b"%PDF-1.7 not a picture"}, 415, "not_an_image"),
        ({"content": JPEG[: len(JPEG) // 2]}, 422, "damaged_image"),
        ({"content": encoded(Image.new("1", (8001, 8000)))}, 413, "image_too_large"),
    ],
)
def test_a_bad_upload_gets_a_problem(client, request_, status, code):
    assert_problem(client.post("/v1/analyze", **request_), status, code)


@pytest.mark.parametrize(
    "query",
    [
        "passes=9",
        "passes=1001",
        "passes=x",
        "maps=all",
        "modality=mri",
        "laterality=B",
        "model=x",
        "pases=50",
        "explain=true",
        "model=oct&modality=fundus",
    ],
)
def test_a_bad_option_is_named(client, query):
    detail = assert_problem(
        client.post(f"/v1/analyze?{query}", content=JPEG), 422, "invalid_option"
    )
    assert query.split("=")[0] in detail


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_limit_holds_with_or_without_a_length(make_client, chunked):
    client = make_client(max_upload_mb=0.001)
    response = client.post("/v1/analyze", content=iter([JPEG]) if chunked else JPEG)
    assert "0.001 MB" in assert_problem(response, 413, "upload_too_large")
    assert "maculens_queue_bytes 0.0" in client.get("/metrics").text


def test_a_large_upload_opens_no_file_for_writing(client):
    noise = np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)
    data = encoded(Image.fromarray(noise), "TIFF")
    client.post("/v1/analyze", files={"file": data})  # lazy imports may write bytecode
    written, watching = [], True

    def watch(event, args):
        if watching and (event.startswith("tempfile") or (event == "open" and args[2] & 3)):
            written.append(args[0])

    sys.addaudithook(watch)
    response = client.post("/v1/analyze", files={"file": data})
    watching = False
    assert (response.status_code, written) == (200, [])


def test_a_busy_service_answers_probes_and_turns_the_excess_away(make_client, monkeypatch):
    app = make_client(max_queue=1).app
    analyze, started, release = (
        app.state.service.analyzer.read,
        threading.Event(),
        threading.Event(),
    )

    def slow(*args, **options):
        started.set()
        assert release.wait(30)
        return analyze(*args, **options)

    monkeypatch.setattr(app.state.service.analyzer, "read", slow)

    async def scenario():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://test"
        ) as http:
            first = asyncio.create_task(http.post("/v1/analyze", content=JPEG))
            await asyncio.to_thread(started.wait, 30)
            probe, excess = (
                await http.get("/health/ready"),
                await http.post("/v1/analyze", content=JPEG),
            )
            release.set()
            return probe, excess, await first

    probe, excess, first = asyncio.run(scenario())
    assert (probe.status_code, first.status_code, excess.headers["retry-after"]) == (200, 200, "1")
    assert_problem(excess, 503, "overloaded")


def test_an_unexpected_error_leaks_nothing(client, monkeypatch, caplog):
    secret = "Patient 4711"

    def fail(*args, **options):
        raise KeyError(secret)

    monkeypatch.setattr(client.app.state.service.analyzer, "read", fail)
    response = client.post("/v1/analyze", content=JPEG)
    assert_problem(response, 500, "internal_error")
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + response.text


def test_models_are_described(client):
    fundus_model, oct_model = client.get("/v1/models").json()["models"]
    assert (fundus_model["device"], fundus_model["not_assessed"]) == ("cpu", ["ped"])
    assert fundus_model["thresholds"]["amd"]["present"] == 0.8
    assert client.get("/v1/models/oct").json() == oct_model
    assert_problem(client.get("/v1/models/mri"), 404, "unknown_model")


def test_unknown_routes_and_methods_get_problems(client):
    assert_problem(client.get("/nowhere"), 404, "not_found")
    assert_problem(client.get("/v1/analyze"), 405, "method_not_allowed")


def test_metrics_count_outcomes(client):
    client.post("/v1/analyze", content=JPEG)
    client.post("/v1/analyze", content=b"text")
    metrics = client.get("/metrics").text
    assert 'maculens_analyses_total{model="fundus",referred="true",status="ok"} 1.0' in metrics
    assert 'maculens_problems_total{code="not_an_image"} 1.0' in metrics


def test_the_openapi_file_is_current(repository):
    stored = [
        json.loads((repository / "openapi" / f"{n}.json").read_text())
        for n in ("openapi", "postman")
    ]
    current = bare_app().openapi()
    assert stored == [current, postman_collection(current)], "run `make openapi`"


def test_a_generated_client_is_clean_and_reads_our_errors(repository, tmp_path):
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--meta=none"]
    (tmp_path / "config.json").write_text('{"post_hooks": []}')
    command += [f"--path={repository / 'openapi' / 'openapi.json'}", "--config=config.json"]
    ended = subprocess.run(
        [*command, "--output-path=made"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ended.returncode, "WARNING" in (ended.stdout + ended.stderr).upper()) == (0, False), (
        ended.stderr
    )
    assert (
        "Problem.from_dict" in (tmp_path / "made" / "api" / "analysis" / "analyze.py").read_text()
    )


def test_one_bad_file_fails_no_other_in_a_batch(client):
    files = [("file", data) for data in (JPEG, b"text", JPEG[:900], encoded(fundus()))]
    results = client.post("/v1/analyze/batch", files=files).json()["results"]
    answers = [result.get("code") or result["diagnosis"]["label"] for result in results]
    assert answers == ["amd", "not_an_image", "damaged_image", "normal"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"x-api-key": "on"}, 401),
        ({"x-api-key": "one"}, 200),
        ({"authorization": "Bearer two"}, 200),
    ],
)
def test_keys_guard_the_api_but_not_the_probes(make_client, headers, status):
    client = make_client(api_keys="one, two")
    assert client.post("/v1/analyze", content=JPEG, headers=headers).status_code == status
    assert client.get("/v1/models", headers=headers).status_code == status
    assert client.get("/health/ready", headers=headers).status_code == 200


def test_an_open_address_needs_keys_or_a_gateway():
    with pytest.raises(ValueError, match="MACULENS_API_KEYS"):
        Settings(host="0.0.0.0")
    assert Settings(host="0.0.0.0", gateway_auth=True).keys == []


@pytest.mark.parametrize(("side", "large"), [(128, False), (900, True)])
def test_the_source_hash_is_that_of_the_file_whatever_its_size(client, side, large):
    data = encoded(fundus(side=side), "BMP")
    assert (len(data) > HASHED_ASIDE) is large
    source = client.post("/v1/analyze", content=data).json()["source"]
    assert source["sha256"] == hashlib.sha256(data).hexdigest()


def test_no_request_reaches_an_installed_opentelemetry(client, monkeypatch):
    """A cluster may inject one, and a URL can name a patient."""
    trace = pytest.importorskip("opentelemetry.trace", reason="this FastAPI has no telemetry")
    asked = []

    class Recording(trace.TracerProvider):
        def get_tracer(self, *names, **_):
            asked.append(names)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "get_tracer_provider", Recording)
    assert client.post("/v1/analyze?name=Roe", content=b"").status_code == 422
    assert asked == []
