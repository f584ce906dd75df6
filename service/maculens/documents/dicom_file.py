"""Whose result this is: the patient and study copied from the source, and repeatable UIDs."""

import io
from typing import Any

from pydicom import DataElement, Dataset, dcmwrite
from pydicom.valuerep import STR_VR

from maculens import __version__
from maculens.analysis.results import Analysis
from maculens.documents.codes import derived_id
from maculens.errors import NoDicomReport
from maculens.imaging.dicom.tags import ALWAYS_COPIED, COPIED_IF_PRESENT, MANUFACTURER, UIDS

UTF_8 = "ISO_IR 192"


def check_reportable(header: Dataset | None) -> Dataset:
    if header is None or not all(isinstance(header.get(k), str) and header.get(k) for k in UIDS):
        raise NoDicomReport(
            "A DICOM report needs a DICOM source with study, series and instance UIDs. "
            "Ask for JSON or FHIR."
        )
    return header


def anonymous_reference(header: Dataset) -> Dataset:
    """The source as highdicom is shown it. It rejects real faults, such as a sex of "U"."""
    reference = Dataset()
    for keyword in (*UIDS, "Rows", "Columns", *ALWAYS_COPIED):
        setattr(reference, keyword, None if keyword in ALWAYS_COPIED else header.get(keyword))
    return reference


def derived_uid(*parts: object) -> str:
    return f"2.25.{derived_id(*parts).int}"


def naming(kind: str, series_number: int, analysis: Analysis, header: Dataset) -> dict[str, Any]:
    """highdicom's arguments. A retry gives the same UIDs, so the PACS keeps one copy."""
    version = (kind, analysis.model and analysis.model.sha256, analysis.laterality)
    return {
        "series_instance_uid": derived_uid(header.StudyInstanceUID, *version, "series"),
        "sop_instance_uid": derived_uid(header.SOPInstanceUID, *version),
        "series_number": series_number,
        "instance_number": 1,
        "series_description": f"Maculens {kind} (research use)",
        "manufacturer": MANUFACTURER,
        "software_versions": __version__,
        "specific_character_set": UTF_8,
    }


def copy_patient(result: Dataset, header: Dataset) -> Dataset:
    for keyword in (*ALWAYS_COPIED, *COPIED_IF_PRESENT):
        if keyword in header:
            setattr(result, keyword, _as_text(header[keyword]))
    return result


def _as_text(element: DataElement) -> object:
    """Decoded with the source's character set, so that it is written again as UTF-8."""
    if element.VR not in ("SQ", *STR_VR):
        return element.value
    if element.VR != "SQ":
        return str(element.value) if element.VM == 1 else [*map(str, element.value or [])]
    copies = [Dataset() for _ in element.value]
    for copy, item in zip(copies, element.value, strict=True):
        for inner in item:
            copy.add_new(inner.tag, inner.VR, _as_text(inner))
    return copies


def to_bytes(dataset: Dataset) -> bytes:
    saved = io.BytesIO()
    dcmwrite(saved, dataset)
    return saved.getvalue()
