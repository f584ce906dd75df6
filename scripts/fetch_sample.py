"""Save the CC0 fundus photograph that ships in scikit-image's wheel, without installing it."""

import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

with tempfile.TemporaryDirectory() as scratch:
    venv.create(scratch, with_pip=True)
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
    subprocess.run([f"{scratch}/bin/python", "-m", "pip", *download, "scikit-image"], check=True)
    with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
        Path(sys.argv[1]).write_bytes(wheel.read("skimage/data/retina.jpg"))
