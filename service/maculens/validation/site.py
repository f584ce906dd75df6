"""`maculens calibrate`: a copy of a bundle, with thresholds fitted on a site's own labels."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from maculens.analysis.decisions import decide_findings, refer
from maculens.bundle.manifest import Manifest
from maculens.bundle.model import Bundle, find_bundle, write_manifest
from maculens.bundle.runtime import Runtime
from maculens.bundle.sampling import to_probabilities
from maculens.datasets.cases import in_split
from maculens.datasets.labels import cases_of
from maculens.datasets.sheets import read_sheet
from maculens.datasets.truth import eye_groups
from maculens.errors import OutputError
from maculens.validation.calibration import calibrate
from maculens.validation.observations import Observations, observe
from maculens.validation.report import render
from maculens.validation.tables import Table
from maculens.validation.thresholds import Policy


def calibrate_bundle(
    folder: Path, labels: Path, out: Path, split: str | None, changes: dict[str, Any]
) -> Table:
    """Write the new bundle to `out`, and return what its thresholds change."""
    if out.exists() and any(out.iterdir()):
        raise OutputError(f"{out} is not empty. Choose a new folder for the new bundle.")
    folder = find_bundle(folder)
    bundle, sheet = Bundle(folder, Runtime()), read_sheet(labels)
    if out.resolve().is_relative_to(folder.resolve()):
        raise OutputError(f"{out} is inside the bundle. Choose a folder beside it.")
    old = bundle.manifest
    policy = Policy.model_validate(old.calibration.get("policy", {}) | changes)
    # A bundle that did not learn from these patients can use all but the test ones.
    learned_from = "split" in sheet.columns or old.training.get("split_by_patient")
    splits = [split] if split else ["val"] if learned_from else ["train", "val"]
    seen = observe(bundle, in_split(cases_of(sheet, old.vocabulary), *splits))
    version = f"{old.version.removesuffix('+calibrated')}+calibrated"
    new = calibrate(old, seen, policy).model_copy(update={"version": version, "quality": {}})
    table = _changes(old, new, seen)
    out.mkdir(parents=True, exist_ok=True)
    for name in new.checksums:
        shutil.copyfile(folder / name, out / name)
    card = folder / "README.md"
    earlier = card.read_text("utf-8") if card.exists() else ""
    (out / card.name).write_text(render("calibrated.md", new, table=table, card=earlier), "utf-8")
    write_manifest(out, new)
    return table


def _changes(old: Manifest, new: Manifest, seen: Observations) -> Table:
    names, groups = list(old.vocabulary.findings), eye_groups(seen.labels, old.vocabulary)
    refused, columns = seen.refused(old), []  # the two share their gate
    for manifest in (old, new):
        probabilities = to_probabilities(seen.logits, manifest)
        answers = [decide_findings(each, manifest, passes=1) for each in probabilities]
        referred = np.array([refer(each, manifest.vocabulary).required for each in answers])
        referred |= refused
        events = {
            "All eyes referred": referred,
            "Eyes with a named disease referred": referred[groups["disease"]],
            "Normal eyes referred": referred[groups["normal"]],
        }
        for name, truth in zip(names, seen.labels.T, strict=True):
            present = np.array([each[name].present for each in answers]) & ~refused
            events[f"{name}: sensitivity"] = present[truth == 1]
            events[f"{name}: specificity"] = ~present[truth == 0]
        columns.append(
            {name: f"{e.mean():.1%} ({e.sum()}/{e.size})" for name, e in events.items() if e.size}
        )
    return Table(
        "What the new thresholds change",
        f"On the {len(seen.labels)} images that they were fitted on. "
        "`maculens evaluate` measures them on the test split.",
        ["Measure", "Before", "After"],
        [[name, before, columns[1][name]] for name, before in columns[0].items()],
    )
