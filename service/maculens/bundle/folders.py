"""Finding bundles: the shipped ones, and those in the folders that a user names."""

import os
from importlib import resources
from pathlib import Path
from typing import get_args

from maculens.bundle.manifest import Manifest
from maculens.bundle.model import MANIFEST, Bundle, read_manifest
from maculens.bundle.runtime import Runtime
from maculens.errors import BundleError
from maculens.imaging.header import Modality


def open_bundles(places: str | os.PathLike[str] | None, runtime: Runtime) -> dict[str, Bundle]:
    bundles: dict[str, Bundle] = {}
    for path in bundles_in(places):
        bundle = Bundle(path, runtime)
        if bundles.setdefault(bundle.manifest.name, bundle) is not bundle:
            raise BundleError(f"Two bundles in {places} are named {bundle.manifest.name}.")
    return bundles


def bundle_names(places: str | os.PathLike[str] | None) -> list[str]:
    return [read_manifest(folder, verified=False).name for folder in bundles_in(places)]


def bundles_in(places: str | os.PathLike[str] | None) -> list[Path]:
    """Each place is a bundle, a folder of them or a shipped one's name. Commas part them."""
    whole = Path(places) if places else _shipped()
    each = [whole] if whole.exists() else [Path(part) for part in str(places).split(",") if part]
    return [path for place in each for path in _bundle_folders(place)]


def find_bundle(source: Path) -> Path:
    """The folder of the one bundle at a path, or else of the shipped bundle of that name."""
    folder, *others = _bundle_folders(source)
    if others:
        raise BundleError(f"{source} holds several bundles. Name one of them.")
    return folder


def _bundle_folders(folder: Path) -> list[Path]:
    if str(folder) in get_args(Modality) and not any(folder.glob(f"**/{MANIFEST}")):
        folder = _shipped() / folder
    if not folder.is_dir():
        raise BundleError(f"The models folder {folder} does not exist.")
    # Any trace of a bundle counts, so that one which lost its manifest is not skipped in silence.
    traces = (MANIFEST, "*.onnx", f"[!.]*/{MANIFEST}", "[!.]*/*.onnx")
    if folders := sorted({path.parent for trace in traces for path in folder.glob(trace)}):
        return folders
    raise BundleError(f"The folder {folder} holds no bundle.")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=1).encode() + b"\n")


def _shipped() -> Path:
    package = Path(str(resources.files("maculens")))
    in_wheel = package / "models"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "models"
