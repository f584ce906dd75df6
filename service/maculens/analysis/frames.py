"""One picture read by one bundle."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from maculens.analysis.decisions import decide_findings
from maculens.analysis.results import Finding, Options
from maculens.bundle.manifest import Check
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.imaging.preparation import Prepared, prepare
from maculens.imaging.source import Picture

Stage = Callable[[str], AbstractContextManager[object]]
"""Wraps each named step of the work, to time it or to stop it."""


@dataclass(frozen=True)
class FrameReading:
    """Either a failed check, or findings with their maps still to be rendered."""

    number: int
    picture: Picture
    prepared: Prepared
    failed: Check | None = None
    passes: int = 0
    findings: dict[str, Finding] = field(default_factory=dict)
    maps: dict[str, Scores] = field(default_factory=dict)


def read_frame(
    number: int, picture: Picture, bundle: Bundle, asked: Options, stage: Stage
) -> FrameReading:
    manifest = bundle.manifest
    with stage("prepare"):
        prepared = prepare(picture, manifest.preprocessing)
    with stage("trunk"):
        encoded = bundle.encode(prepared.pixels)
    with stage("head"):
        if failed := bundle.failed_check(encoded):
            return FrameReading(number, picture, prepared, failed)
        samples = bundle.sample(encoded, asked.passes or 0)
        passes = min(asked.passes or manifest.sampling.passes, len(samples.logits))
        probabilities = to_probabilities(samples.logits, manifest)
        findings = decide_findings(
            probabilities, manifest, passes=passes, histograms=asked.histograms
        )
    return FrameReading(number, picture, prepared, None, passes, findings, samples.maps)
