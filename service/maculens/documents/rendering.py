"""The pictures of a result, made only for the frames that decided it."""

import numpy as np

from maculens.analysis.decisions import leading_class
from maculens.analysis.results import ActivationMap, Explanation, Options
from maculens.analysis.volume import Conclusion, Slice
from maculens.bundle.model import Bundle
from maculens.bundle.sampling import Scores
from maculens.documents.maps import CYAN, MAGENTA, Canvas, Colour, render_map


def add_maps(
    conclusion: Conclusion, bundle: Bundle, asked: Options, *, volume: bool
) -> Explanation | None:
    """Give each finding the map of the frame that it comes from, and explain if that was asked."""
    findings, evidence = conclusion.verdict.findings, conclusion.evidence
    pictures = {piece.number: piece.picture for piece in evidence.values()}
    canvases = {n: Canvas(picture) for n, picture in pictures.items() if asked.maps == "overlay"}

    def drawn(cells: Scores, piece: Slice, present: bool, colour: Colour) -> ActivationMap:
        assert piece.prepared
        frame, canvas = piece.number if volume else None, canvases.get(piece.number)
        box = piece.prepared.box
        return render_map(cells, box, present=present, canvas=canvas, frame=frame, colour=colour)

    for name, piece in evidence.items():
        if asked.maps != "none" and name in piece.maps:
            findings[name].map = drawn(piece.maps[name], piece, findings[name].present, CYAN)
    if not asked.explain:
        return None
    label = leading_class(findings, bundle.manifest.vocabulary)
    piece = evidence[label]
    relevance = bundle.relevance(piece.encoded, label).clip(min=0)
    # Saturating the top keeps a few hot pixels from leaving the rest invisible.
    levels = (relevance / (np.quantile(relevance, 0.998) or 1)).clip(max=1)
    return Explanation(**dict(drawn(levels, piece, False, MAGENTA)), label=label)
