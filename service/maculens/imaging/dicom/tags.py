"""What a DICOM header says of the picture: its eye, and whether a model here may read it."""

from collections.abc import Mapping
from typing import Literal

from pydicom import Dataset, uid

MANUFACTURER = "Maculens"
# What results take from their source.
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
ALWAYS_COPIED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
COPIED_IF_PRESENT = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence"),
    *("IssuerOfAccessionNumberSequence", "StudyDescription"),
)
_PHOTOGRAPHY = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
)
_OTHER_IMAGE_TYPES = {
    "REDFREE": "a red-free photograph",
    "RED": "a red-light photograph",
    "BLUE": "a blue-light photograph",
    "FA": "a fluorescein angiogram",
    "ICG": "an indocyanine green angiogram",
    "MONTAGE": "a montage",
}
# PS3.16 CID 4202 and CID 4209, as SNOMED CT codes and as the SNOMED RT codes that came before.
_OTHER_DEVICES = {
    "a slit lamp": ("397247004", "A-2B201"),
    "an external camera": ("409903006", "R-1021B"),
    "a specular microscope": ("409899004", "R-1021C"),
    "an operating microscope": ("102321001", "A-2B210"),
    "a keratoscope": ("397522002", "A-00FCA"),
    "a pupillograph": ("420827006", "A-00FF4"),
}
_OTHER_ANATOMY = {
    "the anterior chamber": ("31636006", "T-AA050"),
    "the ciliary body": ("29534007", "T-AA400"),
    "the conjunctiva": ("29445007", "T-AA860"),
    "the cornea": ("28726007", "T-AA200"),
    "the eyelid": ("80243003", "T-AA810", "62736007", "38934000"),
    "the iris": ("41296002", "T-AA500"),
    "the lens": ("78076003", "T-AA700"),
    "the sclera": ("18619003", "T-AA110"),
}


def parse_identity(header: Dataset) -> None:
    """pydicom parses an element on first use, which for these would be after the analysis."""
    for keyword in (*UIDS, *ALWAYS_COPIED, *COPIED_IF_PRESENT):
        header.get(keyword)


def is_own_result(header: Dataset) -> bool:
    return bool(header.get("Manufacturer") == MANUFACTURER)


def laterality(header: Dataset) -> Literal["L", "R"] | None:
    """The first of the three tags that has a value. "Both" names no eye."""
    values = [
        header.get("ImageLaterality"),
        *(item.get("FrameLaterality") for item in _frame_anatomy(header)),
        header.get("Laterality"),
    ]
    side = next((str(value).strip().upper() for value in values if value), None)
    return "L" if side == "L" else "R" if side == "R" else None


def modality(header: Dataset) -> Literal["fundus", "oct"] | None:
    sop_class = header.get("SOPClassUID")
    if sop_class == uid.OphthalmicTomographyImageStorage:
        return "oct"
    return "fundus" if sop_class in _PHOTOGRAPHY else None


def why_unsupported(header: Dataset) -> str | None:
    sop_class = uid.UID(str(header.get("SOPClassUID", "")))
    general = sop_class == uid.VLPhotographicImageStorage or f"{sop_class}.".startswith(
        f"{uid.SecondaryCaptureImageStorage}."
    )
    if not general and not modality(header):
        # An unknown UID is its own name, and is not ours to repeat.
        name = sop_class.name if sop_class.name != sop_class else "unknown"
        return f"Its SOP class is {name}."
    image_type = header.get("ImageType") or []
    for value in [image_type] if isinstance(image_type, str) else image_type:
        if kind := _OTHER_IMAGE_TYPES.get(value.strip().upper()):
            return f"Its Image Type marks it as {kind}."
    devices = _codes(header, "AcquisitionDeviceTypeCodeSequence")
    if device := _named(devices, _OTHER_DEVICES):
        return f"It was taken with {device}."
    regions = [
        c for d in (header, *_frame_anatomy(header)) for c in _codes(d, "AnatomicRegionSequence")
    ]
    if region := _named(regions, _OTHER_ANATOMY):
        return f"It shows {region}."
    return None


def _frame_anatomy(header: Dataset) -> list[Dataset]:
    groups = [
        header,
        *header.get("SharedFunctionalGroupsSequence", []),
        *header.get("PerFrameFunctionalGroupsSequence", [])[:1],
    ]
    return [item for group in groups for item in group.get("FrameAnatomySequence", [])]


def _codes(dataset: Dataset, keyword: str) -> list[str]:
    return [str(item.get("CodeValue")) for item in dataset.get(keyword, [])]


def _named(codes: list[str], table: Mapping[str, tuple[str, ...]]) -> str | None:
    return next((name for name, known in table.items() if set(known) & set(codes)), None)
