"""The report's pictures, as data URLs, so that the report is one file."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from maculens.documents.maps import Canvas, encode_jpeg, read_levels
from maculens.validation.measures import Figures, Sample

WORST = 12


def plots(figures: Figures) -> list[str]:
    everything = figures["sources"]["all"]
    charts = [
        _chart(
            f"ROC: {source}",
            ("1 - specificity", "Sensitivity"),
            {name: finding["roc"] for name, finding in part["findings"].items()},
        )
        for source, part in figures["sources"].items()
    ]
    reliability = {
        name: np.transpose(finding["calibration"]["points"]).tolist()
        for name, finding in everything["findings"].items()
    }
    coverage = {
        name: [range(len(curve["accuracy"])), curve["accuracy"]]
        for name, curve in figures["uncertainty"].items()
    }
    return [
        *charts,
        _chart("Reliability", ("Probability", "Share present"), reliability),
        _chart("Accuracy against referred", ("Referred, %", "Accuracy of the rest"), coverage),
    ]


def _chart(
    title: str, axes: tuple[str, str], lines: Mapping[str, Sequence[Sequence[float]]]
) -> str:
    figure = Figure((4.6, 4), layout="constrained")
    plot = figure.subplots()
    plot.set(title=title.replace("$", r"\$"), xlabel=axes[0], ylabel=axes[1])
    for index, (name, points) in enumerate(lines.items()):
        if points:
            plot.plot(*points, label=name, linestyle="-" if index < 10 else "--")
    if plot.lines:
        plot.legend(fontsize=8)
    saved = io.BytesIO()
    figure.savefig(saved, format="png", dpi=90)
    return "data:image/png;base64," + base64.b64encode(saved.getvalue()).decode()


def worst_errors(sample: Sample) -> list[dict[str, str]]:
    """The images whose class probability is furthest from the label, with that class's map."""
    count = len(sample.vocabulary.classes)
    wrong = sample.known & (sample.present != sample.truth) & sample.read[:, None]
    gaps = np.where(wrong, np.abs(sample.probability - sample.truth), 0)[:, :count]
    gallery = []
    for row in np.argsort(-gaps.max(1))[: min(WORST, gaps.any(1).sum())]:
        reading, column = sample.readings[row], gaps[row].argmax()
        name = sample.names[column]
        finding = reading.analysis.classes[name]
        canvas = Canvas(reading.case.picture(), 320)
        picture: Image.Image = canvas.image
        if finding.map:
            picture = canvas.draw(read_levels(finding.map), finding.map.box)
        caption = (
            f"{reading.case.image.name} ({reading.case.source_label}): {name} is "
            f"{int(sample.truth[row, column])}, and was given {finding.probability:.2f}"
        )
        gallery.append(
            {"url": "data:image/jpeg;base64," + encode_jpeg(picture), "caption": caption}
        )
    return gallery
