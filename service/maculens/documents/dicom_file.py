"""A result as a DICOM file of its source's patient and study.

It is encoded here, in explicit little endian and UTF-8. pydicom would take longer over a report
than the analysis does, and would check each of the patient's values under the program's settings.
"""

import hashlib
import struct
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.uid import ExplicitVRLittleEndian

from maculens import __version__
from maculens.documents.codes import Concept, derived_uid
from maculens.imaging.dicom.tags import ALWAYS_COPIED, MANUFACTURER
from maculens.imaging.header import Header

Attributes = Mapping[str, Any]
"""Values by keyword. A sequence is a list of these."""
_NUMBERS = {"US": "<H", "UL": "<I"}


class Series(NamedTuple):
    uid: str
    number: int
    description: str


class DicomFile(NamedTuple):
    sop_class: str
    series_uid: str
    uid: str
    data: bytes


def dicom_file(sop_class: str, series: Series, header: Header, content: Attributes) -> DicomFile:
    """Its UID is a hash of all but the time of writing, so one UID means one content."""
    elements = _elements(
        {
            **dict.fromkeys(ALWAYS_COPIED, ""),
            **header.identity,
            **{keyword: [item] for keyword, item in header.issuers.items()},
            "SpecificCharacterSet": "ISO_IR 192",
            "SOPClassUID": sop_class,
            "StudyInstanceUID": header.study_uid,
            "SeriesInstanceUID": series.uid,
            "SeriesNumber": series.number,
            "SeriesDescription": series.description,
            "InstanceNumber": 1,
            "Manufacturer": MANUFACTURER,
            "SoftwareVersions": __version__,
            **content,
        }
    )
    uid, now = derived_uid(hashlib.sha256(_joined(elements)).hexdigest()), datetime.now()
    stamps = {"SOPInstanceUID": uid, "ContentDate": f"{now:%Y%m%d}", "ContentTime": f"{now:%H%M%S}"}
    meta = _encoded(
        {
            "FileMetaInformationVersion": b"\0\1",
            "MediaStorageSOPClassUID": sop_class,
            "MediaStorageSOPInstanceUID": uid,
            "TransferSyntaxUID": ExplicitVRLittleEndian,
            "ImplementationClassUID": derived_uid("implementation"),
        }
    )
    start = bytes(128) + b"DICM" + _encoded({"FileMetaInformationGroupLength": len(meta)}) + meta
    return DicomFile(sop_class, series.uid, uid, start + _joined(elements | _elements(stamps)))


def coded(concept: Concept) -> list[Attributes]:
    """A code sequence's value."""
    return [
        {
            "CodeValue" if len(concept.value) <= 16 else "LongCodeValue": concept.value,
            "CodingSchemeDesignator": concept.scheme,
            "CodeMeaning": concept.meaning[:64],
        }
    ]


def reference(sop_class: str, uid: str) -> dict[str, Any]:
    return {"ReferencedSOPClassUID": sop_class, "ReferencedSOPInstanceUID": uid}


def _encoded(attributes: Attributes) -> bytes:
    return _joined(_elements(attributes))


def _joined(elements: dict[int, bytes]) -> bytes:
    return b"".join(elements[tag] for tag in sorted(elements))


def _elements(attributes: Attributes) -> dict[int, bytes]:
    elements = {}
    for keyword, value in attributes.items():
        tag, vr, start = _entry(keyword)
        if vr == "SQ":
            items = map(_encoded, value)
            body = b"".join(b"\xfe\xff\x00\xe0" + struct.pack("<I", len(i)) + i for i in items)
        elif vr in _NUMBERS:
            body = struct.pack(_NUMBERS[vr], value)
        else:
            body = value if isinstance(value, bytes) else str(value).encode(errors="replace")
        if len(body) % 2:
            body += b"\0" if vr in ("UI", "OB") else b" "
        elements[tag] = start + struct.pack("<I" if len(start) == 8 else "<H", len(body)) + body
    return elements


@cache
def _entry(keyword: str) -> tuple[int, str, bytes]:
    """An element's tag and VR, and its bytes as far as the length (PS3.5 7.1.2)."""
    tag = tag_for_keyword(keyword)
    assert tag is not None
    vr = dictionary_VR(tag)[:2]
    start = struct.pack("<HH2s", tag >> 16, tag & 0xFFFF, vr.encode())
    return tag, vr, start + (b"\0\0" if vr in ("SQ", "OB", "UT", "UC", "UR") else b"")
