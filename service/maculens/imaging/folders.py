"""The images below a folder."""

from pathlib import Path

from maculens.imaging.decoding import SIGNATURE_BYTES, format_of

_SUFFIXES = {*".bmp .dcm .j2k .jp2 .jpeg .jpg .png .ppm .tif .tiff .webp".split()}  # noqa: SIM905


def images_below(folder: Path) -> list[Path]:
    """The visible files that are images by name or by content, in order."""
    visible = (p for p in sorted(folder.rglob("*")) if not _is_hidden(p.relative_to(folder)))
    return [path for path in visible if path.is_file() and _is_image(path)]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _is_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or bool(format_of(file.read(SIGNATURE_BYTES)))
    except OSError:
        return True  # so that it is reported
