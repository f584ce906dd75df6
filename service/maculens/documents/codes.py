"""Codes, sentences and ids that the DICOM and FHIR results share."""

import uuid
from typing import NamedTuple

from maculens import __version__
from maculens.analysis.results import Analysis
from maculens.bundle.vocabulary import Vocabulary

PRIVATE = "99MACULENS"
_NAMESPACE = uuid.UUID("3d0e6a0c-6f0b-4f57-9a55-8b1f6c0d7e21")


class Concept(NamedTuple):
    value: str
    scheme: str
    meaning: str


PRESENCE = {
    True: Concept("52101004", "SCT", "Present"),
    False: Concept("272519000", "SCT", "Absent"),
}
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


def conclusion(analysis: Analysis) -> list[str]:
    """The referral first, then the diagnosis or why there is none, then the notice."""
    referral, diagnosis = analysis.referral, analysis.diagnosis
    lines = ["No referral is indicated by this image."]
    if referral.required:
        lines = [f"Refer: {', '.join(referral.reasons)}. Priority: {referral.priority}."]
    if diagnosis:
        lines.append(f"{diagnosis.display} (probability {diagnosis.probability:.2f}).")
    else:
        lines.append(f"No diagnosis: the image is {analysis.status}. {analysis.detail}")
    if analysis.scope == "b_scan":
        lines.append("One B-scan does not speak for the eye.")
    if analysis.not_assessed:
        lines.append(f"Not assessed: {', '.join(analysis.not_assessed).replace('_', ' ')}.")
    return [*lines, analysis.notice]


def algorithm_version(analysis: Analysis) -> str:
    model = analysis.model
    return (
        f"{__version__}; {model.name} {model.version} {model.sha256[:12]}" if model else __version__
    )


def derived_id(*parts: object) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, "|".join(map(str, (__version__, *parts))))
