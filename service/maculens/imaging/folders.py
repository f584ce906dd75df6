"""The images below a folder."""

import os
from pathlib import Path

from maculens.imaging.decoding import SIGNATURE_BYTES, format_of

# With those that cannot be read, so that they are reported and not passed over.
_SUFFIXES = {
    *(".bmp", ".dcm", ".dicom", ".j2k", ".jp2", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff"),
    *(".webp", ".vol", ".avif", ".gif", ".heic", ".heif", ".jxl", ".jxr", ".psd", ".tga", ".pcx"),
    *(".cr2", ".cr3", ".dng", ".nef", ".arw", ".raw", ".e2e", ".sdb", ".fda", ".fds", ".img"),
    *(".oct", ".nii", ".avi", ".mp4"),
}


def files_below(folder: Path) -> list[Path]:
    """The visible files, in order, through links too."""
    found, seen = list[Path](), set[Path]()

    def unreadable(error: OSError) -> None:
        found.append(Path(error.filename))

    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.is_file() or not path.exists()]
    return sorted(found)


def is_image(path: Path) -> bool:
    """By its name or by its content."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or bool(format_of(file.read(SIGNATURE_BYTES)))
    except OSError:
        return True  # so that it is reported
