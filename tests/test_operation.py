"""Real server processes: their logs, their ends, and the gateway and alerts of deploy/."""

import hashlib
import json
import math
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import parse_headers
from pathlib import Path

import httpx2
import numpy as np
import psutil
import pytest
import yaml
from kubernetes_validate import validate

from dicoms import dicom
from generated import encoded, fundus, tiff, volume
from maculens.api.admission import Ticket
from maculens.api.ledger import shape_of
from maculens.api.metrics import counters
from maculens.api.server import worker_count
from maculens.api.service import Service, Shared
from maculens.errors import Overloaded
from maculens.settings import Settings
from processes import eventually, free_port, listening, serving

JPEG = encoded(fundus(spot=(0.4, 0.5)), "JPEG")
VOLUME = tiff(np.concatenate([volume("." * 8)] * 250))


def client_of(port):
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)


def metric(http, name):
    lines = http.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(name)), 0)


def program(name):
    return (
        shutil.which(name, path="/usr/sbin") or shutil.which(name) or pytest.skip(f"needs {name}")
    )


def test_the_log_is_json_with_an_audit_line_and_nothing_of_the_patient(models, capfd):
    file = dicom(np.asarray(fundus()), PatientName="Zyx^Wvu", PatientID="ZYX4711")
    with serving(port := free_port(), "--models", models), client_of(port) as http:
        named = {"x-request-id": "visit-7"}
        good = http.post("/v1/analyze", files={"file": ("zyx.dcm", file)}, headers=named)
        bad = [
            http.post("/v1/analyze", files={"file": ("zyx.dcm", file[:-99])}),
            http.post("/v1/analyze?passes=zyx", content=file, headers={"x-request-id": "Zyx Wvu"}),
            http.get("/v1/models/zyx"),
            http.get("/zyx"),
        ]
        metrics = http.get("/metrics").text
    log = "".join(capfd.readouterr())
    (audit,) = [line for line in map(json.loads, log.splitlines()) if line["message"] == "analysis"]
    assert good.headers["x-request-id"] == audit["request_id"] == "visit-7"
    assert audit["image_sha256"] == good.json()["source"]["sha256"]
    assert (audit["model"], audit["status"]) == (good.json()["model"], "ok")
    assert all(reply.is_client_error and reply.headers["x-request-id"] in log for reply in bad)
    assert "zyx" not in "".join([log, metrics, *(reply.text for reply in bad)]).lower()
    for stage in ("upload", "queue", "decode", "prepare", "trunk", "head", "render"):
        assert f'maculens_stage_seconds_count{{stage="{stage}"}} 0.0' not in metrics
        assert f'stage="{stage}"' in metrics


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_the_request_in_hand(models, workers):
    with (
        serving(port := free_port(), "--models", models, "--workers", workers) as server,
        client_of(port) as http,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(http.post, "/v1/analyze", content=VOLUME)
        eventually(lambda: metric(http, "maculens_queue_requests"))
        server.send_signal(signal.SIGTERM)
        assert len(reply.result().json()["frames"]) == 2000
        assert server.wait(30) in (0, -signal.SIGTERM)


def test_a_slow_or_vanished_client_holds_no_worker(models):
    def sending(body, length):
        connection = socket.create_connection(("127.0.0.1", port))
        head = f"POST /v1/analyze HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    settings = {"MACULENS_THREADS": "1", "MACULENS_MAX_QUEUE": "1"}
    with serving(port := free_port(), "--models", models, **settings), client_of(port) as http:
        with sending(JPEG[:100], len(JPEG)):
            assert http.post("/v1/analyze", content=JPEG).status_code == 200
        with sending(VOLUME, len(VOLUME)):
            eventually(lambda: metric(http, "maculens_queue_requests"))
        eventually(lambda: metric(http, 'maculens_problems_total{code="client_gone"}'))
        assert metric(http, 'maculens_stage_seconds_count{stage="trunk"}') < 2000
        assert metric(http, "maculens_queue_bytes") == 0


def test_idle_and_half_sent_connections_are_closed(models):
    starts = [
        b"",
        b"POST /v1/analyze HTTP/1.1\r\nHo",
        b"POST /v1/analyze HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nx",
    ]
    with serving(port := free_port(), "--models", models, MACULENS_IDLE_SECONDS="0.2"):
        for start in starts:
            with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
                connection.sendall(start)
                assert connection.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")


def test_large_stalled_uploads_leave_room_for_a_small_one(make_client):
    client = make_client(max_queue_mb=1)
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(Ticket(client.app.state.service.workers)) for _ in "12"
        )
        first.hold(5_000_000)
        with suppress(Overloaded):
            while True:
                second.hold(100)
        second.hold(-100)  # it stalls just short of being refused
        assert client.post("/v1/analyze", content=JPEG).status_code == 200


@pytest.mark.parametrize(
    ("build", "device", "expected"),
    [("onnxruntime", "auto", 16), ("onnxruntime-gpu", "auto", 8), ("onnxruntime-gpu", "cpu", 16)],
)
def test_each_core_has_a_worker_unless_they_share_a_gpu(monkeypatch, build, device, expected):
    monkeypatch.setattr("maculens.api.server.installed_builds", lambda: [build])
    assert worker_count(Settings(threads=16, device=device)) == expected
    assert worker_count(Settings(threads=1, device=device)) == 1


def test_a_lone_request_borrows_a_core_only_from_idle_workers(models):
    memory = bytearray(8 * math.prod(shape_of(counters(["fundus", "oct"]), 2)))
    own, other = (Service(Settings(models=models, threads=2), Shared(memory, 2)) for _ in "12")
    runtime = own.analyzer._runtime
    assert (runtime.threads, runtime.widest) == (1, 2)
    with own.ledger.holding("requests", 1), runtime.busy():
        assert runtime.has_spare_cores()
        with other.ledger.holding("requests", 1):
            assert not runtime.has_spare_cores()


def test_workers_share_their_limits_and_metrics_and_one_that_dies_is_replaced(models):
    def fresh(name):  # a new connection may reach either worker
        with client_of(port) as http:
            return metric(http, name)

    answered = 'maculens_analyses_total{model="fundus",referred="false",status="ok"}'
    arguments = ("--models", models, "--workers", 2)
    with serving(port := free_port(), *arguments, MACULENS_MAX_QUEUE="1") as server:
        eventually(lambda: fresh("maculens_workers") == 2)
        url = f"http://127.0.0.1:{port}/v1/analyze"
        assert {httpx2.post(url, content=JPEG).status_code for _ in range(12)} == {200}
        with ThreadPoolExecutor() as pool:
            long = pool.submit(httpx2.post, url, content=VOLUME, timeout=60)
            eventually(lambda: fresh("maculens_queue_requests"))
            assert {httpx2.post(url, content=JPEG).status_code for _ in range(4)} == {503}
            assert long.result().status_code == 200
        workers = [
            each
            for each in psutil.Process(server.pid).children()
            if "spawn_main" in str(each.cmdline())
        ]
        workers[0].kill()
        eventually(lambda: not workers[0].is_running() and fresh("maculens_workers") == 2)
        assert {fresh(answered) for _ in range(6)} == {12}
        workers = psutil.Process(server.pid).children()
    eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_service_writes_no_file_and_opens_no_connection(tmp_path, workers):
    """onnxruntime's telemetry would do both, from C++, so the system calls are watched."""
    (home := tmp_path / "home").mkdir()
    trace = [
        program("strace"),
        "-f",
        "-qq",
        "-o",
        tmp_path / "calls",
        "-e",
        "trace=connect,mkdir,openat",
    ]
    serve = ["serve", "--port", port := free_port(), "--workers", workers]
    command = [*trace, sys.executable, "-B", "-m", "maculens", *serve]
    with listening(command, port, cwd=home, HOME=str(home), ORT_DISABLE_TELEMETRY="") as traced:
        assert httpx2.post(
            f"http://127.0.0.1:{port}/v1/analyze", content=JPEG, timeout=60
        ).is_success
        psutil.Process(traced.pid).children()[0].terminate()
        traced.wait(60)
    calls = (tmp_path / "calls").read_text()
    assert ("trunk.onnx" in calls, [*home.iterdir()]) == (True, [])
    made = re.findall(r".*(?:connect\(|mkdir\(|O_CREAT).*", calls)
    # Workers keep their counters in one block of shared memory.
    assert ['"/dev/shm/psm_' in call for call in made] == [True] * (workers > 1)


def test_the_gateway_loses_no_request_when_a_replica_is_killed(models, repository):
    nginx, (front, *ports) = program("nginx"), (free_port() for _ in range(3))
    shipped = (repository / "deploy" / "nginx" / "nginx.conf").read_text()
    replicas = "".join(f"server 127.0.0.1:{port} max_fails=0;" for port in ports)
    local = shipped.replace("server replica:8000 max_fails=0;", replicas)
    local = local.replace("listen 8000", f"listen 127.0.0.1:{front}").replace(
        "/dev/stdout", "access"
    )
    assert "replica:8000" not in local
    large, replies, stop = encoded(fundus(side=1000), "BMP"), [], threading.Event()

    def keep_asking(file):
        with client_of(front) as http:
            while not stop.is_set():
                replies.append(http.post("/v1/analyze?laterality=L", content=file))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # started by root, the workers are nobody
        (folder / "nginx.conf").write_text(local)
        victim, _ = (stack.enter_context(serving(port, "--models", models)) for port in ports)
        command = [nginx, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
        gateway = stack.enter_context(listening(command, front))
        stack.callback(lambda: (gateway.terminate(), gateway.wait(30)))
        pool = stack.enter_context(ThreadPoolExecutor(6))
        stack.callback(stop.set)
        askers = [pool.submit(keep_asking, file) for file in (JPEG, large) * 3]
        eventually(lambda: len(replies) > 40)
        victim.kill()
        eventually(lambda: len(replies) > 120)
        stop.set()
        assert [asker.exception() for asker in askers] == [None] * 6
        log = (folder / "access").read_text()
    assert {reply.status_code for reply in replies} == {200}
    lines = {line["request_id"]: line for line in map(json.loads, log.splitlines())}
    assert any(", " in line["replicas"] for line in lines.values())
    assert replies[0].headers["x-request-id"] in lines
    assert "laterality" not in log


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "config", "deploy/monitoring/prometheus.yml"),
        ("test", "rules", "tests/alerts.yml"),
    ],
)
def test_the_alerts_fire_when_they_should(repository, arguments):
    ended = subprocess.run([program("promtool"), *arguments], cwd=repository, capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the validator's own imports
@pytest.mark.parametrize(
    "name", ["base/deployment", "base/service", "base/scaling", "watch/deployment"]
)
def test_the_manifests_follow_the_kubernetes_schemas(repository, name):
    text = (repository / "deploy" / "kubernetes" / f"{name}.yaml").read_text()
    assert all(validate(each, "1.31", strict=True) for each in yaml.safe_load_all(text))


def test_compose_limits_each_containers_memory_and_prometheus_scrapes_all_of_ours(repository):
    services = yaml.safe_load((repository / "docker-compose.yml").read_text())["services"]
    jobs = yaml.safe_load((repository / "deploy" / "monitoring" / "prometheus.yml").read_text())
    scraped = {n for job in jobs["scrape_configs"] for n in job["dns_sd_configs"][0]["names"]}
    assert all("mem_limit" in service for service in services.values())
    assert scraped == {n for n, each in services.items() if each.get("image") == "maculens:cpu"}
    assert services["maculens-pacs"]["command"][0] == "watch"
    assert "maculens-pacs" in services["bridge"]["depends_on"]


def test_a_full_service_refuses_each_kind_of_upload_alike_and_keeps_the_connection(models):
    def ask(*messages):
        replies = []
        connection.sendall(b"".join(messages))
        for _ in messages:
            status, headers = int(stream.readline().split()[1]), parse_headers(stream)
            body = json.loads(stream.read(int(headers["content-length"])))
            replies.append((status, {n: v for n, v in headers.items() if n != "date"}, body))
        return replies

    start = b"POST /v1/analyze HTTP/1.1\r\nHost: a\r\nX-Request-ID: mine\r\n"
    sized = b"Content-Length: %d\r\n\r\n%s" % (len(JPEG), JPEG)
    probe = b"GET /health/ready HTTP/1.1\r\nHost: a\r\n\r\n"
    uploads = (
        start + sized,
        start + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(probe), probe),
        start + b"Expect: 100-continue\r\n" + sized,  # which the application itself refuses
    )
    arguments = ("--models", models, "--workers", 1)
    with (
        serving(port := free_port(), *arguments, MACULENS_MAX_QUEUE="1"),
        client_of(port) as client,
        socket.create_connection(("127.0.0.1", port), 60) as connection,
        connection.makefile("rb") as stream,
        ThreadPoolExecutor() as pool,
    ):
        long = pool.submit(client.post, "/v1/analyze", content=VOLUME)
        eventually(lambda: metric(client, "maculens_queue_requests"))
        first, *others = (reply for upload in uploads for reply in ask(upload))
        assert (first[0], first[1]["x-request-id"], first[2]["code"]) == (503, "mine", "overloaded")
        assert others == [first] * 2
        assert [reply[0] for reply in ask(uploads[0], probe, uploads[0])] == [503, 200, 503]
        assert ask(uploads[0]) == [first]
        assert metric(client, 'maculens_problems_total{code="overloaded"}') == 6
        assert long.result().status_code == 200
        assert ask(uploads[0])[0][2]["status"] == "ok"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_upload_arrives_whole(models, chunked):
    file = encoded(fundus(side=1500), "BMP")
    pieces = (file[at : at + 100_001] for at in range(0, len(file), 100_001))
    with serving(port := free_port(), "--models", models, "--workers", 1), client_of(port) as http:
        reply = http.post("/v1/analyze", content=pieces if chunked else file)
    assert reply.json()["source"]["sha256"] == hashlib.sha256(file).hexdigest()
