"""`maculens evaluate` and `calibrate`: a bundle on a site's own labels."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maculens.bundle.folders import find_bundle, write_manifest
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle
from maculens.bundle.runtime import Runtime
from maculens.datasets.cases import Case, in_split, shares_pictures, witnesses
from maculens.datasets.index import Index
from maculens.datasets.labels import cases_of, unused_columns
from maculens.datasets.sheets import Sheet, read_sheet
from maculens.errors import OutputError
from maculens.notices import notice
from maculens.validation.calibration import calibrate
from maculens.validation.figures import Figures
from maculens.validation.measures import answers_of
from maculens.validation.policy import Policy
from maculens.validation.predictions import Predictions, predict
from maculens.validation.report import render, write_report
from maculens.validation.tables import Table
from maculens.validation.visits import visits_of

STORE = "predictions"


def evaluate_bundle(
    source: Path,
    labels: Path,
    split: str | None,
    out: Path,
    *,
    columns: Mapping[str, str] | None = None,
    prevalence: float | None = None,
) -> Figures:
    bundle, sheet, cases = _open(source, labels, columns, out / STORE)
    unseen = "split" not in sheet.columns and not _was_fitted_on(bundle.manifest, cases)
    split = split or ("all" if unseen else "test")
    chosen = cases if split == "all" else in_split(cases, split)
    notice(f"Scoring {len(chosen)} of the {len(cases)} rows{f': {split}' * (split != 'all')}.")
    return write_report(
        bundle, bundle.manifest, chosen, split, out, out / STORE, prevalence=prevalence
    )


def calibrate_bundle(
    source: Path,
    labels: Path,
    out: Path,
    split: str | None,
    changes: dict[str, Any],
    *,
    columns: Mapping[str, str] | None = None,
    report: Path | None = None,
) -> Table:
    """Write the new bundle to `out`, and return what its thresholds change.

    `report` is the folder of an evaluation, whose predictions save running the model again.
    """
    if out.exists() and any(out.iterdir()):
        raise OutputError(f"{out} is not empty. Choose a new folder for the new bundle.")
    folder = find_bundle(source)
    if out.resolve().is_relative_to(folder.resolve()):
        raise OutputError(f"{out} is inside the bundle. Choose a folder beside it.")
    with TemporaryDirectory() as scratch:
        store = report / STORE if report else Path(scratch)
        bundle, sheet, cases = _open(folder, labels, columns, store)
        old = bundle.manifest
        # A bundle that did not learn from these patients can use all but the test ones.
        learned_from = "split" in sheet.columns or old.training.get("split_by_patient")
        splits = [split] if split else ["val"] if learned_from else ["train", "val"]
        seen = predict(bundle, cases if split == "all" else in_split(cases, *splits), store)
    notice(f"Fitting on {len(seen.cases)} of the {len(cases)} rows: {' and '.join(splits)}.")
    # A new risk or rule replaces an earlier choice of operating point.
    earlier = old.calibration.get("policy", {}) | ({"sensitivity": None} if changes else {})
    new = calibrate(old, seen, Policy.model_validate(earlier | changes))
    new = new.model_copy(
        update={
            "format": 2,
            "version": f"{old.version.removesuffix('+calibrated')}+calibrated",
            "quality": {},
            "calibration": new.calibration | {"witnesses": witnesses(seen.cases)},
        }
    )
    table = _changes(old, new, seen)
    out.mkdir(parents=True, exist_ok=True)
    for name in new.checksums:
        shutil.copyfile(folder / name, out / name)
    card = folder / "README.md"
    text = card.read_text("utf-8") if card.exists() else ""
    (out / card.name).write_text(render("calibrated.md", new, table=table, card=text), "utf-8")
    write_manifest(out, new)
    return table


def _open(
    source: Path, labels: Path, columns: Mapping[str, str] | None, store: Path
) -> tuple[Bundle, Sheet, list[Case]]:
    bundle, sheet = Bundle(find_bundle(source), Runtime(threads=1)), read_sheet(labels, columns)
    if unused := unused_columns(sheet, bundle.manifest.vocabulary):
        notice(f"These columns go unused: {', '.join(unused)}. --column can give them a meaning.")
    return bundle, sheet, cases_of(sheet, bundle.manifest.vocabulary, Index(store))


def _was_fitted_on(manifest: Manifest, cases: list[Case]) -> bool:
    marks = [*manifest.training.get("witnesses", ()), *manifest.calibration.get("witnesses", ())]
    if manifest.format == 1:  # it does not say on what
        return bool(manifest.training.get("split_by_patient")) or "+calibrated" in manifest.version
    return shares_pictures(cases, marks)


def _changes(old: Manifest, new: Manifest, seen: Predictions) -> Table:
    columns = []
    for manifest in (old, new):
        answers = answers_of(seen, manifest)
        patients = visits_of(seen, answers.analyses.tolist(), manifest, "patients").screening()
        rates = {
            "Patients with a named disease missed": patients.diseased.cleared,
            "Healthy patients cleared": patients.healthy.cleared,
            "Images with a named disease cleared": answers.rate(
                answers.cleared, answers.groups["disease"]
            ),
            "Healthy images cleared": answers.rate(answers.cleared, answers.groups["normal"]),
        }
        for index, name in enumerate(manifest.vocabulary.findings):
            truth, present = answers.truth[:, index], answers.present[:, index]
            rates[f"{name}: sensitivity"] = answers.rate(present, truth)
            rates[f"{name}: specificity"] = answers.rate(~present, answers.known[:, index] & ~truth)
        columns.append(rates)
    return Table.of(
        "What the new thresholds change",
        f"On the {len(seen.cases)} images that they were fitted on, with a refused one as wrong. "
        "maculens evaluate measures them on the test split.",
        (
            {"Measure": name, "Before": before, "After": columns[1][name]}
            for name, before in columns[0].items()
            if before.of
        ),
    )
