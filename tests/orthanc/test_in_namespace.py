"""Orthanc listens on every interface, so its tests run where there is only loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def test_round_trips_with_orthanc():
    if not Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so").exists():
        pytest.skip("needs Debian's orthanc and orthanc-dicomweb")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    inner = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("round_trips.py")]
    assert subprocess.run([*ISOLATED, *inner], timeout=900).returncode == 0
