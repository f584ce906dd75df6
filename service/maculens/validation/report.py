"""`maculens evaluate`: one report, as JSON and as HTML, and the model card made from it."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from maculens.analyzer import Analyzer
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import find_bundle
from maculens.datasets.cases import Case, in_split
from maculens.datasets.labels import read_cases
from maculens.validation.measures import Figures, Sample, measure
from maculens.validation.plots import plots, worst_errors
from maculens.validation.readings import read_all
from maculens.validation.tables import detail_tables, summary_tables


def evaluate_bundle(source: Path, labels: Path, split: str, out: Path) -> Figures:
    analyzer = Analyzer(find_bundle(source))
    (bundle,) = analyzer.bundles.values()
    cases = in_split(read_cases(labels, bundle.manifest.vocabulary), split)
    return evaluate_cases(analyzer, cases, split, out)


def evaluate_cases(analyzer: Analyzer, cases: list[Case], split: str, out: Path) -> Figures:
    (bundle,) = analyzer.bundles.values()
    manifest, readings = bundle.manifest, read_all(analyzer, bundle, cases)
    model = {"name": manifest.name, "version": manifest.version, "checksums": manifest.checksums}
    figures = {"model": model, "split": split} | measure(readings, manifest.vocabulary)
    gallery = worst_errors(Sample(readings, manifest.vocabulary))
    tables = [*summary_tables(figures), *detail_tables(figures, manifest.vocabulary)]
    page = render(
        "report.html", manifest, split=split, tables=tables, plots=plots(figures), gallery=gallery
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.json").write_text(json.dumps(figures, indent=1), "utf-8")
    (out / "report.html").write_text(page, "utf-8")
    return figures


def headline(figures: Figures) -> Figures:
    """The few figures that a manifest carries, and /v1/models shows."""
    sources = {
        name: {
            "images": source["images"],
            "auc": {n: f["auc"] for n, f in source["findings"].items() if f["auc"] is not None},
            "cleared": {group: cleared["rate"] for group, cleared in source["cleared"].items()},
        }
        | (
            {"accuracy": source["diagnosis"]["before_referral"]["accuracy"]["rate"]}
            if "diagnosis" in source
            else {}
        )
        for name, source in figures["sources"].items()
    }
    return {"split": figures["split"], "sources": sources, "maps": figures["maps"]}


def model_card(manifest: Manifest, figures: Figures, limits: tuple[str, ...]) -> str:
    return render(
        "card.md", manifest, split=figures["split"], tables=summary_tables(figures), limits=limits
    )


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
