"""The series that results are filed in, named so that a person can tell them apart."""

from typing import Literal

from maculens.analysis import wording
from maculens.documents.codes import derived_uid
from maculens.documents.dicom_file import Series
from maculens.documents.visit import Image

_IMAGE_NUMBERS = {"report": 9010, "findings": 9020}
_STUDY_NUMBERS = {"PDF": 9100, "structured": 9101}


def image_series(kind: Literal["report", "findings"], image: Image) -> Series:
    side = image.instance.laterality
    return Series(
        derived_uid(image.header.study_uid, kind, side),
        _IMAGE_NUMBERS[kind] + list(wording.EYES).index(side) + 1,
        f"Maculens image {kind}, {wording.EYES[side].lower()} (research use)",
    )


def study_series(kind: Literal["PDF", "structured"], images: str, earlier: int = 0) -> Series:
    """`images` names the study and its set of images, so the UID says what a report covers."""
    revision = f", update {earlier}" if earlier else ""
    return Series(
        derived_uid(images, kind),
        _STUDY_NUMBERS[kind] + 2 * earlier,
        f"Maculens patient report, {kind}{revision} (research use)",
    )


def is_study_report(series_number: float) -> bool:
    return series_number >= _STUDY_NUMBERS["structured"] and series_number % 2 == 1
