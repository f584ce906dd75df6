"""The figures as tables of text, for the report and the model card alike."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import rich.console
import rich.table

from maculens.bundle.vocabulary import Vocabulary
from maculens.validation.figures import Figures
from maculens.validation.statistics import Rate
from maculens.validation.visits import OperatingPoint, Screening

MISSING = "n/a"
Row = Mapping[str, object]


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, note: str, rows: Iterable[Row]) -> "Table":
        """From each row's cells by heading. A column with nothing to say is left out."""
        texts = [{heading: _text(cell) for heading, cell in row.items()} for row in rows]
        header = [h for h in (texts[0] if texts else ()) if any(row[h] != MISSING for row in texts)]
        return cls(title, note, header, [[row[heading] for heading in header] for row in texts])

    def show(self) -> None:
        table = rich.table.Table(*self.header, title=self.title, caption=self.note)
        for row in self.rows:
            table.add_row(*row)
        rich.console.Console(markup=False).print(table)


def _text(cell: object) -> str:
    return (
        MISSING if cell in (None, "") else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
    )


def _ranged(rate: Rate) -> str:
    low, high = rate.interval
    return f"{rate.count} ({rate.rate:.1%}; {low:.1%} to {high:.1%})" if rate.of else MISSING


def screening_table(unit: str, screening: Screening) -> Table:
    groups = {
        f"All {unit}": screening.everyone,
        "With a named disease": screening.diseased,
        "Healthy": screening.healthy,
    }
    return Table.of(
        unit.capitalize(),
        f"Those with a named disease and no referral are the missed {unit}. Referred includes "
        "those sent for review. Ranges are 95% intervals.",
        (
            {
                "Group": name,
                "Number": outcomes.referred.of,
                "Referred": _ranged(outcomes.referred),
                "To be retaken": _ranged(outcomes.retake),
                "No referral": _ranged(outcomes.cleared),
            }
            for name, outcomes in groups.items()
            if outcomes.referred.of
        ),
    )


def operating_table(figures: Figures) -> Table | None:
    if not (points := figures.operating_points):
        return None

    # Several settings may give one point, and then share a row.
    settings: dict[tuple[float, float], list[OperatingPoint]] = {}
    for choice in points.choices:
        settings.setdefault((choice.referrals, choice.misses), []).append(choice)

    def row(alike: list[OperatingPoint]) -> Row:
        point, asked = alike[0], ", ".join(str(each.asked) for each in alike)
        return {
            "Setting": f"--sensitivity {asked}" if point.asked else "As it is now",
            "Diseased patients not cleared": _ranged(point.sensitivity),
            "Healthy patients cleared": _ranged(point.healthy_cleared),
            "Referred per 1,000": f"{point.referrals:.0f}",
            "Retaken per 1,000": f"{point.retakes:.0f}",
            "Missed per 1,000": f"{point.misses:.1f}",
        }

    return Table.of(
        "Operating points",
        f"For 1,000 patients of whom {points.prevalence:.1%} have a named disease and the rest are "
        "healthy. Give a setting to maculens calibrate. The row that you choose flatters itself on "
        "these patients, so confirm it on others.",
        map(row, [[points.current], *settings.values()]),
    )


def summary_tables(figures: Figures, vocabulary: Vocabulary) -> list[Table]:
    makers = (_referral, _diagnosis, _findings, _grades, _maps, _passes)
    return [table for make in makers if (table := make(figures, vocabulary)).rows]


def _diagnosis(figures: Figures, _: Vocabulary) -> Table:
    return Table.of(
        "Diagnosis",
        "With the retina hidden, accuracy should be no better than naming the commonest class.",
        (
            {
                "Source": name,
                "Accuracy": d.before_referral.accuracy,
                "Uncertain": d.referred,
                "Accuracy of the rest": d.after_referral.accuracy,
                "Calibration error": d.calibration.error,
                "Retina hidden": d.accuracy_retina_hidden.rate,
                "Commonest class": d.commonest_class,
            }
            for name, source in figures.sources.items()
            if (d := source.diagnosis) and d.referred.of
        ),
    )


def _findings(figures: Figures, _: Vocabulary) -> Table:
    return Table.of(
        "Findings",
        "AUCs are of the images that were read. A refused one counts as wrong in the sensitivity "
        "and specificity, and as the worst score under 'With refused'. Intervals are 95%, "
        "from resampling patients. 'Against diseased' keeps only negatives with another disease. "
        "'Retina hidden' is the AUC from the border and background alone, which should be 0.5.",
        (
            {
                "Source": name,
                "Finding": finding,
                "Pos/neg": f"{f.positives}/{f.negatives}",
                "AUC": f"{f.auc_of_read:.3f} ({f.interval[0]:.2f}-{f.interval[1]:.2f})",
                "With refused": f.auc,
                "Against diseased": f.auc_against_diseased,
                "Retina hidden": f.auc_retina_hidden,
                "Sensitivity": f.before_referral.recall,
                "Specificity": f.before_referral.specificity,
                "Calibration error": f.calibration.error,
            }
            for name, source in figures.sources.items()
            for finding, f in source.findings.items()
            if f.interval
        ),
    )


def _referral(figures: Figures, _: Vocabulary) -> Table:
    return Table.of(
        "Single images",
        "Cleared means no referral. The bound is one-sided, 95%, and counts a patient's images as "
        "one case. 'Supported' is the share of disease diagnoses with a named lesion.",
        (
            {
                "Source": name,
                "Refused": source.refused,
                "Named disease cleared": (disease := source.cleared["disease"]),
                "Its upper bound": f"{disease.upper:.1%}" if disease.of else None,
                "Any abnormality cleared": source.cleared["abnormal"],
                "Healthy cleared": source.cleared["normal"],
                "Supported": source.supported,
            }
            for name, source in figures.sources.items()
        ),
    )


def _grades(figures: Figures, vocabulary: Vocabulary) -> Table:
    return Table.of(
        "Grades",
        "Agreement with the labels, among the images that were read.",
        (
            {"Source": name, "Scale": vocabulary.scales[scale].display, "Quadratic kappa": kappa}
            for name, source in figures.sources.items()
            for scale, kappa in source.kappa.items()
        ),
    )


def _maps(figures: Figures, _: Vocabulary) -> Table:
    return Table.of(
        "Maps",
        "The served 8-bit maps against expert masks. A cell that a mask touches is lesion.",
        (
            {
                "Lesion": name,
                "Images": each.images,
                "Coarse segmentation AUC": each.auc,
                "Highest cell on the lesion": each.peak_on_lesion,
            }
            for name, each in figures.maps.items()
        ),
    )


def _passes(figures: Figures, _: Vocabulary) -> Table:
    return Table.of(
        "What the passes add",
        "Class answers ranked by one pass without dropout, by the median of the passes, "
        "and by the cautious end of their interval.",
        (
            {"Ranked by": name.replace("_", " "), "AUC for telling errors": curve.error_auc}
            | {f"Accuracy, {share}% referred": curve.accuracy[share] for share in (0, 10, 20)}
            for name, curve in figures.uncertainty.items()
            if curve.accuracy
        ),
    )


def detail_tables(figures: Figures, vocabulary: Vocabulary) -> list[Table]:
    stages = {"before_referral": "before referral", "after_referral": "after referral"}
    classes = list(vocabulary.classes)
    confusions = [
        Table.of(
            f"Confusion: {name}, {words}",
            "Rows are labels, and columns answers.",
            (
                {"Label": label} | dict(zip([*classes, "refused"], row, strict=True))
                for label, row in zip(
                    classes, getattr(source.diagnosis, stage).confusion, strict=True
                )
                if any(row)
            ),
        )
        for name, source in figures.sources.items()
        if source.diagnosis
        for stage, words in stages.items()
    ]
    counts = Table.of(
        "Before and after the uncertain are referred",
        "",
        (
            {"Finding": name, "Stage": words}
            | dict(zip(("TN", "FP", "FN", "TP"), [*c.confusion[0], *c.confusion[1]], strict=True))
            | {"Precision": c.precision, "Recall": c.recall, "F1": c.f1}
            for name, finding in figures.sources["all"].findings.items()
            for stage, words in stages.items()
            if any(map(any, (c := getattr(finding, stage)).confusion))
        ),
    )
    outcomes = Table.of(
        "By the source's own label",
        "",
        (
            {"Label": name, "Images": each.images, "Cleared": each.cleared, "Urgent": each.urgent}
            | {"Answers": ", ".join(f"{answer} {n}" for answer, n in each.answers.items())}
            for name, each in figures.source_labels.items()
            if name
        ),
    )
    return [table for table in (*confusions, counts, outcomes) if table.rows]
