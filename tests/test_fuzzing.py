"""Generated requests against a real server whose memory is capped: no 5xx, crash or hang."""

import resource
import socket
import subprocess
import sys

import httpx2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicoms import dicom
from generated import encoded, fundus, tiff, volume
from maculens.errors import MalformedUpload
from maculens.pacs.multipart import Splitter
from processes import free_port, serving

FILES = [
    *(encoded(fundus(), format) for format in ("JPEG", "PNG", "BMP", "WEBP", "JPEG2000")),
    tiff(volume(".x")),
    dicom(np.asarray(fundus())),
]
EDITS = st.lists(
    st.tuples(st.integers(0, 900), st.integers(0, 4), st.binary(max_size=4)), max_size=4
)
CONFIGURATION = """
hooks = "hooks"
[[operations]]
include-path = "/v1/studies/{uid}/analyze"
checks.not_a_server_error.expected-statuses = ["4xx", 502]
"""
HOOKS = """
import schemathesis
schemathesis.serializer.alias("multipart/related", "application/octet-stream")
"""


@pytest.fixture(scope="module")
def address(models):
    with socket.socket() as pacs:  # bound but not listening, so the PACS is down
        pacs.bind(("127.0.0.1", 0))
        settings = {"PACS_URL": f"http://127.0.0.1:{pacs.getsockname()[1]}", "PACS_ATTEMPTS": "1"}
        variables = {f"MACULENS_{k}": v for k, v in (settings | {"THREADS": "2"}).items()}
        with serving(port := free_port(), "--models", models, **variables) as server:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
            yield f"http://127.0.0.1:{port}"
            assert server.poll() is None


def related(parts):
    head = b"--edge\r\nContent-Type: application/dicom\r\n\r\n"
    return b"".join(head + part + b"\r\n" for part in parts) + b"--edge--\r\n"


def edited(data, edits):
    for start, length, new in edits:
        data = data[:start] + new + data[start + length :]
    return data


def test_schemathesis_finds_nothing(address, repository, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    (tmp_path / "hooks.py").write_text(HOOKS)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", repository / "openapi/openapi.json"]
    command += [f"--url={address}", f"--checks={checks}", "--seed=0", "--max-examples=15"]
    ended = subprocess.run(
        [*command, "--request-timeout=20"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stdout
    assert "Tested: 12" in ended.stdout


@given(st.lists(st.sampled_from(FILES), min_size=1, max_size=2), EDITS)
def test_a_mutated_upload_gets_an_answer_or_a_problem(address, files, edits):
    headers = {"content-type": 'multipart/related; type="application/dicom"; boundary=edge'}
    body = edited(related(files), edits)
    reply = httpx2.post(f"{address}/v1/analyze/batch", content=body, headers=headers, timeout=20)
    assert reply.status_code in (200, 422)


PARTS = st.lists(
    st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"\xff"])).map(b"".join),
    min_size=1,
    max_size=3,
)


def split(body, step):
    splitter = Splitter("edge")
    try:
        for start in range(0, len(body), step):
            splitter.write(body[start : start + step])
        splitter.check_ended()
    except MalformedUpload:
        return None
    return [part.body.getvalue() for part in splitter.parts]


@given(PARTS, st.integers(1, 40))
def test_related_parts_come_out_whole_however_they_arrive(parts, step):
    assert split(related(parts), step) == parts


@given(PARTS, st.integers(1, 40), st.data())
def test_a_truncated_related_body_is_refused(parts, step, data):
    body = related(parts)
    assert split(body[: data.draw(st.integers(0, len(body) - 4))], step) is None
