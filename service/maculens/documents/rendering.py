"""The pictures of a result, made only for the frames that decided it."""

import numpy as np

from maculens.analysis.decisions import leading_class
from maculens.analysis.frames import FrameReading
from maculens.analysis.results import ActivationMap, Explanation, Finding, Options
from maculens.analysis.volume import Volume
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores
from maculens.documents.maps import CYAN, MAGENTA, Canvas, Colour, render_map


def render(
    volume: Volume, bundle: Bundle, asked: Options
) -> tuple[dict[str, Finding], Explanation | None]:
    """The eye's findings, each with the map of the frame that it comes from."""
    pictures = {reading.number: reading.picture for reading in volume.evidence.values()}
    canvases = {n: Canvas(picture) for n, picture in pictures.items() if asked.maps == "overlay"}

    def drawn(cells: Scores, reading: FrameReading, present: bool, colour: Colour) -> ActivationMap:
        frame = reading.number if len(volume.frames) > 1 else None
        canvas = canvases.get(reading.number)
        box = reading.prepared.box
        return render_map(cells, box, present=present, canvas=canvas, frame=frame, colour=colour)

    findings = volume.findings
    for name, reading in volume.evidence.items():
        if asked.maps != "none" and name in reading.maps:
            findings[name].map = drawn(reading.maps[name], reading, findings[name].present, CYAN)
    if not asked.explain:
        return findings, None
    label = leading_class(findings, bundle.manifest.vocabulary)
    reading = volume.evidence[label]
    relevance = bundle.relevance(reading.prepared.pixels, label).clip(min=0)
    # Saturating the top keeps a few hot pixels from leaving the rest invisible.
    levels = (relevance / (np.quantile(relevance, 0.998) or 1)).clip(max=1)
    heat = drawn(levels, reading, False, MAGENTA)
    return findings, Explanation(**dict(heat), label=label)
