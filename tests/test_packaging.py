import re
import shutil
import subprocess
import sys
import zipfile

import httpx2
import skimage.data
from PIL import Image

from generated import encoded
from processes import free_port, serving


def test_a_wheel_serves_its_own_models_without_torch(repository, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=repository, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "maculens_training" / "recipes" / "oct.toml").exists()
    for package in ("torch", "scipy", "sklearn", "matplotlib"):
        (site / f"{package}.py").write_text("raise ImportError")
    shutil.rmtree(site / "maculens" / "models" / "oct")  # tells these models from the checkout's
    port = free_port()
    with (
        serving(port, cwd=tmp_path, PYTHONPATH=str(site)),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        assert [model["name"] for model in http.get("/v1/models").json()["models"]] == ["fundus"]
        photograph = encoded(Image.fromarray(skimage.data.retina()), "JPEG")
        assert http.post("/v1/analyze", files={"file": photograph}).json()["status"] == "ok"


def test_start_up_stops_with_one_line(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    command = [sys.executable, "-m", "maculens", "serve", "--port", "0", "--models", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert ended.stderr.startswith(f"maculens: The bundle {tmp_path} cannot be served: format")


def test_imports_run_one_way(repository):
    order = [
        *("errors", "notices", "allocator", "parallel"),
        *("imaging", "bundle", "settings", "analysis", "audit"),
        *("documents", "analyzer", "visits", "datasets", "validation", "pacs", "api", "cli"),
    ]
    source = repository / "service" / "maculens"
    for path in set(source.rglob("*.py")) - set(source.glob("__*.py")):
        own, text = path.relative_to(source).parts[0].removesuffix(".py"), path.read_text()
        assert set(re.findall(r"from maculens\.(\w+)", text)) <= set(order[: order.index(own) + 1])
        assert own == "cli" or not re.search(r"(from|import) (maculens_training|torch)", text)
