"""The elements of a DICOM file or of a DICOMweb listing, as plain text and numbers.

pydicom validates a value as it converts it. It then warns, quoting the patient's name or id, or
raises, as a setting of the whole program decides. So text is read from the raw bytes here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydicom import Dataset
from pydicom.charset import decode_bytes
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.valuerep import STR_VR, TEXT_VR_DELIMS

from maculens.errors import UploadTooLarge

LONGEST_TEXT = 1024
LARGEST_SEQUENCE = 2_000_000  # bytes, of one that is read: parsing takes 0.4 s for each million


class Elements(ABC):
    @abstractmethod
    def _values(self, tag: int) -> Sequence[Any]: ...

    @abstractmethod
    def items(self, keyword: str) -> Sequence["Elements"]: ...

    def texts(self, keyword: str) -> list[str]:
        return [str(value).strip(" \0") for value in self._values(_tag(keyword))]

    def text(self, keyword: str) -> str:
        return "\\".join(self.texts(keyword))

    def number(self, keyword: str) -> float | None:
        """The first value. Some writers use their locale's decimal comma."""
        with suppress(ValueError, IndexError):
            value = float(self.texts(keyword)[0].replace(",", "."))
            return value if math.isfinite(value) else None
        return None


class FileElements(Elements):
    def __init__(self, dataset: Dataset, encodings: str | Sequence[str] | None = None) -> None:
        self.dataset = dataset
        self._encodings = encodings or dataset.original_character_set or "iso8859"

    def _values(self, tag: int) -> Sequence[Any]:
        if tag not in self.dataset:
            return []
        element = self.dataset.get_item(tag, keep_deferred=True)
        if isinstance(element, RawDataElement) and dictionary_VR(tag) in STR_VR:
            names = [self._encodings] if isinstance(self._encodings, str) else self._encodings
            raw = (element.value or b"")[:LONGEST_TEXT]
            try:
                return decode_bytes(raw, names, TEXT_VR_DELIMS).split("\\")
            except (UnicodeError, LookupError):  # only where the program told pydicom to raise
                return raw.decode("latin-1").split("\\")
        with suppress(Exception):  # a number of the wrong length
            element = self.dataset[tag]
            return element.value if element.VM > 1 else [element.value] * element.VM
        return []

    def items(self, keyword: str) -> Sequence[Elements]:
        if keyword not in self.dataset:
            return []
        element = self.dataset.get_item(keyword, keep_deferred=True)
        if isinstance(element, RawDataElement) and element.length > LARGEST_SEQUENCE:
            raise UploadTooLarge(f"The DICOM header's {keyword} is larger than 2 MB.")
        return [FileElements(item, self._encodings) for item in self.dataset[keyword].value or ()]


class JsonElements(Elements):
    """PS3.18 annex F."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    def _raw(self, tag: int) -> Sequence[Any]:
        return (self._fields.get(f"{tag:08X}") or {}).get("Value") or []

    def _values(self, tag: int) -> Sequence[Any]:
        return [
            "=".join(v.values()) if isinstance(v, dict) else "" if v is None else v
            for v in self._raw(tag)
        ]

    def items(self, keyword: str) -> Sequence[Elements]:
        return [JsonElements(item or {}) for item in self._raw(_tag(keyword))]


def _tag(keyword: str) -> int:
    tag = tag_for_keyword(keyword)
    assert tag is not None
    return tag
