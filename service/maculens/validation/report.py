"""One report, as JSON and as HTML, and the model card made from it."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle
from maculens.datasets.artefacts import NO_DEADLINE, Deadline
from maculens.datasets.cases import Case
from maculens.validation.control import hidden_logits
from maculens.validation.figures import Figures, measure
from maculens.validation.measures import answers_of
from maculens.validation.plots import plots, trade_off, worst_errors
from maculens.validation.predictions import predict
from maculens.validation.tables import (
    detail_tables,
    operating_table,
    screening_table,
    summary_tables,
)


def write_report(
    bundle: Bundle,
    manifest: Manifest,
    cases: list[Case],
    split: str,
    out: Path,
    store: Path,
    *,
    prevalence: float | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> Figures:
    """For the bundle's graphs under the manifest's thresholds. Predictions are kept in `store`."""
    seen, vocabulary = predict(bundle, cases, store, deadline), manifest.vocabulary
    answers = answers_of(seen, manifest, hidden_logits(bundle, cases, store, deadline))
    figures = measure(seen, answers, manifest, split, prevalence)
    page = render(
        "report.html",
        manifest,
        figures=figures,
        screening=[
            screening_table("patients", figures.patients),
            screening_table("eyes", figures.eyes),
        ],
        operating=operating_table(figures),
        curve=figures.operating_points and trade_off(figures.operating_points),
        tables=[*summary_tables(figures, vocabulary), *detail_tables(figures, vocabulary)],
        plots=plots(figures),
        gallery=worst_errors(seen, answers, manifest),
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.json").write_text(figures.model_dump_json(indent=1), "utf-8")
    (out / "report.html").write_text(page, "utf-8")
    return figures


def model_card(manifest: Manifest, figures: Figures, limits: tuple[str, ...]) -> str:
    tables = [
        screening_table("patients", figures.patients),
        *summary_tables(figures, manifest.vocabulary),
    ]
    return render("card.md", manifest, split=figures.split, tables=tables, limits=limits)


def render(template: str, manifest: Manifest, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("maculens.validation"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(manifest=manifest, **values)
