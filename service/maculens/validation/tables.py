"""The figures as tables of text, for the report and the model card alike."""

from typing import NamedTuple

import rich.console
import rich.table

from maculens.bundle.vocabulary import Vocabulary
from maculens.validation.measures import Figures


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]

    def show(self) -> None:
        table = rich.table.Table(*self.header, title=self.title, caption=self.note)
        for row in self.rows:
            table.add_row(*row)
        rich.console.Console(markup=False).print(table)


def summary_tables(figures: Figures) -> list[Table]:
    sources = figures["sources"]
    tables = [
        _diagnosis(sources),
        _findings(sources),
        _referral(sources),
        _maps(figures),
        _passes(figures),
    ]
    return [table for table in tables if table.rows]


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _rate(rate: Figures) -> str:
    return f"{rate['rate']:.1%} ({rate['count']}/{rate['of']})" if rate["of"] else "n/a"


def _diagnosis(sources: Figures) -> Table:
    return Table(
        "Diagnosis",
        "With the retina hidden, accuracy should be no better than naming the commonest class.",
        [
            "Source",
            "Accuracy",
            "Uncertain",
            "Accuracy of the rest",
            "ECE",
            "Retina hidden",
            "Commonest class",
        ],
        [
            [
                name,
                _rate(d["before_referral"]["accuracy"]),
                _rate(d["referred"]),
                _rate(d["after_referral"]["accuracy"]),
                _figure(d["calibration"]["error"]),
                _figure(d["accuracy_retina_hidden"]["rate"]),
                _figure(d["commonest_class"]),
            ]
            for name, source in sources.items()
            if (d := source.get("diagnosis"))
        ],
    )


def _findings(sources: Figures) -> Table:
    return Table(
        "Findings",
        "A refused image counts as the worst score, except under 'Read only'. Intervals are 95%, "
        "from resampling patients. 'Against diseased' keeps only negatives with another disease. "
        "ECE is the expected calibration error. A finding without both positives and negatives "
        "in a source is not measurable there.",
        [
            *("Source", "Finding", "Pos/neg", "AUC", "Read only", "Against diseased"),
            *("Retina hidden", "Sensitivity", "Specificity", "ECE"),
        ],
        [
            [
                name,
                finding,
                f"{f['positives']}/{f['negatives']}",
                "{:.3f} ({:.2f}-{:.2f})".format(f["auc"], *f["interval"]),
                *(
                    _figure(f[f"auc_{key}"])
                    for key in ("of_read", "against_diseased", "retina_hidden")
                ),
                *(_figure(f["before_referral"][key]) for key in ("recall", "specificity")),
                _figure(f["calibration"]["error"]),
            ]
            for name, source in sources.items()
            for finding, f in source["findings"].items()
            if f["auc"] is not None
        ],
    )


def _referral(sources: Figures) -> Table:
    return Table(
        "Referral",
        "Cleared means that `referral.required` is false. The bound is one-sided, 95%, and treats "
        "images as independent. 'Supported' is the share of disease diagnoses with a named lesion.",
        [
            *("Source", "Refused", "Named disease cleared", "Its upper bound"),
            *("Any abnormality cleared", "Normal cleared", "Supported"),
        ],
        [
            [
                name,
                _rate(source["refused"]),
                _rate(source["cleared"]["disease"]),
                f"{source['cleared']['disease']['upper']:.1%}",
                _rate(source["cleared"]["abnormal"]),
                _rate(source["cleared"]["normal"]),
                _rate(source["supported"]),
            ]
            for name, source in sources.items()
        ],
    )


def _maps(figures: Figures) -> Table:
    return Table(
        "Maps",
        "The served 8-bit maps against expert masks. A cell that a mask touches is lesion.",
        ["Lesion", "Images", "Coarse segmentation AUC", "Highest cell on the lesion"],
        [
            [name, str(m["images"]), _figure(m["auc"]), _figure(m["peak_on_lesion"])]
            for name, m in figures["maps"].items()
        ],
    )


def _passes(figures: Figures) -> Table:
    return Table(
        "What the passes add",
        "Class answers ranked by one pass without dropout, by the median of the passes, "
        "and by the cautious end of their interval.",
        ["Ranked by", "AUC for telling errors", "Accuracy, 0% referred", "10%", "20%"],
        [
            [
                name,
                _figure(curve["error_auc"]),
                *(_figure(curve["accuracy"][n]) for n in (0, 10, 20)),
            ]
            for name, curve in figures["uncertainty"].items()
            if curve["accuracy"]
        ],
    )


def detail_tables(figures: Figures, vocabulary: Vocabulary) -> list[Table]:
    stages = ("before_referral", "after_referral")
    classes = list(vocabulary.classes)
    confusions = [
        Table(
            f"Confusion: {name}, {stage.replace('_', ' ')}",
            "Rows are labels, and columns answers.",
            ["", *classes, "refused"],
            [[c, *map(str, row)] for c, row in zip(classes, d[stage]["confusion"], strict=True)],
        )
        for name, source in figures["sources"].items()
        if (d := source.get("diagnosis"))
        for stage in stages
    ]
    counts = Table(
        "Before and after the uncertain are referred",
        "",
        ["Finding", "Stage", "TN", "FP", "FN", "TP", "Precision", "Recall", "F1"],
        [
            [
                name,
                stage.replace("_", " "),
                *(str(count) for row in f[stage]["confusion"] for count in row),
                *(_figure(f[stage][key]) for key in ("precision", "recall", "f1")),
            ]
            for name, f in figures["sources"]["all"]["findings"].items()
            for stage in stages
        ],
    )
    outcomes = Table(
        "By the source's own label",
        "",
        ["Label", "Images", "Cleared", "Urgent", "Answers"],
        [
            [
                name,
                *(str(outcome[key]) for key in ("images", "cleared", "urgent")),
                ", ".join(f"{answer} {count}" for answer, count in outcome["answers"].items()),
            ]
            for name, outcome in figures["source_labels"].items()
        ],
    )
    return [*confusions, counts, outcomes]
