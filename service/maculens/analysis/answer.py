"""A file's conclusion as the `Analysis` that a caller gets."""

from typing import Any

from maculens.analysis import wording
from maculens.analysis.decisions import diagnose, grade
from maculens.analysis.frames import refer_unread
from maculens.analysis.referral import worth_saying
from maculens.analysis.results import Analysis, Scope
from maculens.analysis.volume import Conclusion
from maculens.bundle.manifest import Manifest
from maculens.imaging.header import Header, Modality
from maculens.imaging.source import Refusal


def scope_of(modality: Modality | None, *, several: bool) -> Scope | None:
    if modality == "oct":
        return "volume" if several else "b_scan"
    return modality and "photograph"


def unanswered(refusal: Refusal, known: dict[str, Any]) -> Analysis:
    """`known` holds the fields that do not depend on the findings."""
    return Analysis(
        status=refusal.status,
        cause=refusal.cause,
        detail=refusal.detail,
        referral=refer_unread(refusal),
        **known,
    )


def answer(
    conclusion: Conclusion, manifest: Manifest, header: Header, known: dict[str, Any]
) -> Analysis:
    verdict, vocabulary = conclusion.verdict, manifest.vocabulary
    findings, refusal = verdict.findings, verdict.refusal
    if refusal and refusal.status == "unsupported":
        return unanswered(refusal, known | {"frames": None})
    scope = scope_of(manifest.modality, several=bool(known.get("frames")))
    known = known | {"modality": manifest.modality, "scope": scope}
    if refusal and not findings:
        return unanswered(refusal, known)
    off_macula = header.off_macula or verdict.off_macula
    notes = {
        wording.THIS_IMAGE_ONLY: True,
        wording.ONE_B_SCAN: scope == "b_scan",
        wording.OFF_MACULA: off_macula,
        wording.BOTH_EYES: len(header.sides) > 1,
        wording.not_assessed(vocabulary.not_assessed): vocabulary.not_assessed,
    }
    return Analysis(
        status="ok",
        cause=refusal and refusal.cause,
        detail=refusal and refusal.detail,
        shows_macula=not off_macula,
        passes=verdict.passes,
        diagnosis=diagnose(findings, vocabulary),
        classes={name: findings[name] for name in vocabulary.classes},
        lesions={name: findings[name] for name in vocabulary.lesions},
        grades=grade(findings, vocabulary),
        not_assessed=list(vocabulary.not_assessed),
        referral=verdict.referral,
        notes=[note for note, holds in notes.items() if holds],
        deciding_frames=conclusion.deciding or None,
        deciding_finding=worth_saying(findings, vocabulary).deciding,
        **known,
    )
