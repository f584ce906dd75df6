"""The report's pictures, as data URLs, so that the report is one file."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from maculens.bundle.manifest import Manifest
from maculens.documents.maps import Canvas, encode_jpeg
from maculens.imaging.samples import picture_of
from maculens.validation.figures import Figures, OperatingPoints
from maculens.validation.measures import Answers
from maculens.validation.predictions import Predictions

WORST = 12


def trade_off(points: OperatingPoints) -> str:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    plot = figure.subplots()
    plot.set(xlabel="Patients referred, per 1,000", ylabel="Diseased patients missed, per 1,000")
    plot.plot(*zip(*points.curve, strict=True), color="grey")
    marked = {(p.referrals, p.misses): f"{p.asked}" for p in points.choices}
    for place, label in marked.items():
        plot.plot(*place, "o", color="C0")
        plot.annotate(label, place, (5, 5), textcoords="offset points")
    plot.plot(
        points.current.referrals, points.current.misses, "k*", markersize=14, label="As it is now"
    )
    plot.legend()
    return _data_url(figure)


def plots(figures: Figures) -> list[str]:
    charts = [
        (
            f"ROC: {name}",
            ("1 - specificity", "Sensitivity"),
            {n: f.roc for n, f in s.findings.items()},
        )
        for name, s in figures.sources.items()
    ]
    reliability = {
        name: np.transpose(finding.calibration.points).tolist()
        for name, finding in figures.sources["all"].findings.items()
        if finding.roc
    }
    coverage = {
        name.replace("_", " "): [[*map(float, range(len(curve.accuracy)))], curve.accuracy]
        for name, curve in figures.uncertainty.items()
        if curve.accuracy
    }
    charts.append(("Reliability", ("Probability", "Share present"), reliability))
    charts.append(("Accuracy against referred", ("Referred, %", "Accuracy of the rest"), coverage))
    return [_chart(*chart) for chart in charts if any(chart[2].values())]


def _chart(
    title: str, axes: tuple[str, str], lines: Mapping[str, Sequence[Sequence[float]]]
) -> str:
    figure = Figure((4.6, 4), layout="constrained")
    plot = figure.subplots()
    plot.set(title=title.replace("$", r"\$"), xlabel=axes[0], ylabel=axes[1])
    for index, (name, points) in enumerate(lines.items()):
        if points:
            plot.plot(*points, label=name, linestyle="-" if index < 10 else "--")
    plot.legend(fontsize=8)
    return _data_url(figure)


def _data_url(figure: Figure) -> str:
    saved = io.BytesIO()
    figure.savefig(saved, format="png", dpi=90)
    return "data:image/png;base64," + base64.b64encode(saved.getvalue()).decode()


def worst_errors(seen: Predictions, answers: Answers, manifest: Manifest) -> list[dict[str, str]]:
    """The images whose class probability is furthest from the label, with that class's map."""
    names = list(manifest.vocabulary.classes)
    wrong = answers.known & (answers.present != answers.truth) & answers.read[:, None]
    gaps = np.where(wrong, np.abs(answers.probability - answers.truth), 0)[:, : len(names)]
    gallery = []
    for row in np.argsort(-gaps.max(1))[: min(WORST, gaps.any(1).sum())]:
        case, column = seen.cases[row], gaps[row].argmax()
        shown = picture_of(case.prepared(manifest.preprocessing).pixels.squeeze())
        canvas, name = Canvas(shown, 320), names[column]
        picture: Image.Image = canvas.image
        if name in manifest.maps:
            levels = Image.fromarray(seen.maps[row, manifest.maps.index(name)])
            picture = canvas.draw(levels, (0, 0, shown.width, shown.height))
        caption = (
            f"{case.image.name}: {name} is labelled {int(answers.truth[row, column])}, "
            f"and was given {answers.probability[row, column]:.2f}. {case.source_label}"
        )
        gallery.append(
            {"url": "data:image/jpeg;base64," + encode_jpeg(picture), "caption": caption}
        )
    return gallery
