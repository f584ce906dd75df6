"""The manifest's checks: what each of the gate's scores means, and its limit."""

import numpy as np

from maculens.bundle.manifest import DISC_CENTRED, UNKNOWN_DISEASE, Check
from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case
from maculens_training.gate.defects import DEFECTS
from maculens_training.gate.examples import is_among
from maculens_training.recipes.schema import GateSettings, Recipe

FEWEST_GOOD = 100  # graded images, from which the limit is set on them alone
_NOT_A_RETINA = (
    "This is not a picture that the model knows. "
    "Send one colour fundus photograph, or one upright macular OCT B-scan."
)
_CATARACT = Check(
    cause="cataract",
    status="ungradable",
    detail="A haze hides the retina, and may be a cataract. A retake is unlikely to help.",
    limit=0,
    refer=True,
)
_DISC = Check(cause=DISC_CENTRED, status="ok", detail="It is centred on the optic disc.", limit=0)
_UNKNOWN = Check(cause=UNKNOWN_DISEASE, status="ok", detail="It is like no known class.", limit=0)
_COLOUR_CHECKS = (
    Check(
        cause="colours",
        status="unsupported",
        detail="No retina is this blue. "
        "If it is a fundus photograph, the export swapped red and blue.",
        limit=0,
    ),
    Check(
        cause="false_colour",
        status="unsupported",
        detail="It has the colours of a red and green laser image, such as an ultra-widefield one.",
        limit=0,
    ),
)


def unfitted_checks(recipe: Recipe) -> tuple[Check, ...]:
    assert recipe.gate
    return (
        Check(cause="foreign", status="unsupported", detail=_NOT_A_RETINA, limit=0),
        *(
            Check(cause=cause, status="ungradable", detail=defect.detail, limit=0)
            for cause, defect in DEFECTS[recipe.modality].items()
        ),
        Check(cause="unfamiliar", status="unsupported", detail=_NOT_A_RETINA, limit=0),
        *([_CATARACT] if recipe.gate.cataract else []),
        *([_DISC] if recipe.gate.finds_disc else []),
        *([_UNKNOWN] if recipe.gate.unknown_margin else []),
        *(_COLOUR_CHECKS if recipe.preprocessing.mode == "RGB" else []),
    )


def with_limits(
    checks: tuple[Check, ...], scores: Scores, cases: list[Case], settings: GateSettings
) -> tuple[Check, ...]:
    """Set the limits from the served gate's scores of the validation images."""
    column = {check.cause: scores[:, index] for index, check in enumerate(checks)}
    defects = [check.cause for check in checks if check.status == "ungradable"]
    worst = np.max([column[cause] for cause in defects], axis=0)
    good = np.array([is_among(case, settings.good) for case in cases])
    poor = np.array([is_among(case, settings.poor + settings.cataract) for case in cases])
    if good.sum() >= FEWEST_GOOD:
        quality = float(np.quantile(worst[good], 1 - settings.refused))
        if poor.sum() >= FEWEST_GOOD:  # most pictures lie between the two grades, and can be read
            quality = max(quality, float(np.quantile(worst[poor], 1 - settings.caught)))
    else:
        quality = max(float(np.quantile(worst[~poor], 1 - settings.refused)), 0)
    usual = {cause: float(np.quantile(values, 0.99)) for cause, values in column.items()}
    limits = dict.fromkeys(defects, quality) | {
        "foreign": max(usual["foreign"] + settings.foreign_margin, 0),
        "unfamiliar": usual["unfamiliar"] + np.log(settings.distance_margin),
        UNKNOWN_DISEASE: usual["unfamiliar"] + np.log(settings.unknown_margin or 1),
        "false_colour": 1.1 * usual.get("false_colour", 0),
    }
    return tuple(
        check.model_copy(update={"limit": round(float(limits.get(check.cause, check.limit)), 4)})
        for check in checks
    )
