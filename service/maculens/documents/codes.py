"""Codes and ids that the DICOM and FHIR results share."""

import uuid
from typing import NamedTuple

from maculens import __version__
from maculens.analysis.results import Analysis, Finding
from maculens.bundle.vocabulary import Vocabulary

PRIVATE = "99MACULENS"
_NAMESPACE = uuid.UUID("3d0e6a0c-6f0b-4f57-9a55-8b1f6c0d7e21")


class Concept(NamedTuple):
    value: str
    scheme: str
    meaning: str


PRESENT = Concept("52101004", "SCT", "Present")
ABSENT = Concept("272519000", "SCT", "Absent")
UNDETERMINED = Concept("373068000", "SCT", "Undetermined")
YES_NO = {True: Concept("373066001", "SCT", "Yes"), False: Concept("373067005", "SCT", "No")}
SIDES = {"R": Concept("24028007", "SCT", "Right"), "L": Concept("7771000", "SCT", "Left")}
RETINA = Concept("5665001", "SCT", "Retina")


def private(value: str, meaning: str | None = None) -> Concept:
    return Concept(value, PRIVATE, meaning or value.replace("_", " ").capitalize())


def finding_concept(name: str, display: str, vocabulary: Vocabulary | None) -> Concept:
    label = vocabulary.findings.get(name) if vocabulary else None
    if label and label.code:
        return Concept(label.code.value, label.code.scheme, display)
    return private(name, display)


def presence(finding: Finding) -> Concept:
    """What a reader is told is only possible, a machine is not told is there, or is not."""
    return UNDETERMINED if finding.uncertain else PRESENT if finding.present else ABSENT


def diagnosis_concept(analysis: Analysis | None, vocabulary: Vocabulary | None) -> Concept:
    if not analysis or not (diagnosis := analysis.diagnosis):
        return Concept("110531", "DCM", "Insufficient quality for interpretation")
    if diagnosis.uncertain:
        return UNDETERMINED
    return finding_concept(diagnosis.label, diagnosis.display, vocabulary)


def algorithm_version(analysis: Analysis) -> str:
    model = analysis.model
    return (
        f"{__version__}; {model.name} {model.version} {model.sha256[:12]}" if model else __version__
    )


def derived_id(*parts: object) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, "|".join(map(ascii, parts)))


def derived_uid(*parts: object) -> str:
    return f"2.25.{derived_id(*parts).int}"
