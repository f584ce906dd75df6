"""Fit the gate on the trunk's summaries: a classifier of causes, and a distance."""

import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.bundle.manifest import Check
from maculens.bundle.sampling import Scores
from maculens.datasets.cases import Case
from maculens.imaging.decoding import decode
from maculens.imaging.preparation import Pixels, prepare
from maculens_training.data.augmentation import augment
from maculens_training.gate.defects import DEFECTS, harmless
from maculens_training.gate.drawing import add_noise
from maculens_training.gate.foreign import foreign_picture
from maculens_training.model.network import Encoder
from maculens_training.recipes.schema import GateSettings, Recipe

READABLE, FOREIGN = 0, 1  # the defects follow
AXES = 256
_NOT_A_RETINA = "This is not a picture that the model knows. Send one {}, with nothing around it."
_KINDS = {"fundus": "colour fundus photograph of the macula", "oct": "upright macular OCT B-scan"}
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


class Examples(NamedTuple):
    summaries: Tensor
    causes: Tensor


class Gate(nn.Module):
    """A summary to scores: each cause's log-odds against "readable", the log of the distance from
    the familiar, and for colour two balances that no white-light photograph of a retina has."""

    def __init__(self, examples: Examples, causes: int, *, colour: bool) -> None:
        super().__init__()
        self.colour = colour
        readable = examples.summaries[examples.causes == READABLE]
        self.mean = nn.Buffer(readable.mean(0))
        self.spread = nn.Buffer(readable.std(0) + 1e-4)
        scaled = (readable - self.mean) / self.spread
        size = scaled.shape[1]
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        # Only the main axes are stored. The others are too faint to estimate, and count alike.
        main = min(AXES, size - 1)
        self.faint = float(variances[:-main].mean().clamp(min=0)) + 0.1
        self.axes = nn.Buffer(axes[:, -main:].contiguous())
        self.variances = nn.Buffer(variances[-main:].clamp(min=0) + 0.1)
        self.classifier = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, causes)
        )

    def logits(self, summary: Tensor) -> Tensor:
        logits: Tensor = self.classifier(((summary - self.mean) / self.spread).clamp(-6, 6))
        return logits

    def forward(self, summary: Tensor) -> Tensor:
        logits = self.logits(summary)
        scaled = (summary - self.mean) / self.spread
        along = (scaled @ self.axes).square()
        rest = (scaled.square().sum(1, True) - along.sum(1, True)).clamp(min=0)
        distance = ((along / self.variances).sum(1, True) + rest / self.faint) / scaled.shape[1]
        odds, far = logits[:, 1:] - logits[:, :1], (distance + 1e-9).log() / 2
        # Florid disease can look foreign to the classifier, yet it lies among the familiar.
        scores = [odds[:, :1] + 3 * far, odds[:, 1:], far]
        if self.colour:  # scaled to outweigh the other scores, and so to name the cause
            red, green, blue = summary[:, :3].split(1, 1)
            scores.append(50 * (blue - red) / (blue + red + 0.05))
            scores.append(50 * (green - blue) / (red + 0.005))
        return torch.cat(scores, 1)


def make_examples(encoder: Encoder, cases: list[Case], recipe: Recipe, count: int) -> Examples:
    rng = np.random.default_rng(recipe.schedule.seed)
    torch.manual_seed(recipe.schedule.seed)
    if recipe.gate and (doubtful := recipe.gate.doubtful):
        cases = [case for case in cases if not doubtful.search(case.source_label)]
    defects = len(DEFECTS[recipe.modality])
    causes = rng.choice(2 + defects, count, p=[0.45, 0.25, *[0.3 / defects] * defects])
    summaries = [
        _summarise(encoder, _example(cases[rng.integers(len(cases))], cause, recipe, rng))
        for cause in track(causes, "Making examples for the gate")
    ]
    return Examples(torch.cat(summaries), torch.from_numpy(causes))


def _example(case: Case, cause: int, recipe: Recipe, rng: np.random.Generator) -> Pixels:
    pixels = prepare(case.picture(), recipe.preprocessing).pixels
    if cause == READABLE and rng.random() < 0.25:
        return pixels
    # Mild geometry: a turned or shrunken frame would look like a hidden or off-centre one.
    settings = recipe.augmentation.model_copy(update={"rotation": 8, "shift": 0.02, "zoom": 0.15})
    if rng.random() < 0.7:
        pixels = augment(torch.tensor(pixels[None]), settings)[0][0].numpy()
    image = Image.fromarray(pixels.squeeze())
    if cause == READABLE:
        image = harmless(image, recipe.modality, rng)
    elif cause == FOREIGN:
        image = foreign_picture(image, rng)
    else:
        image = list(DEFECTS[recipe.modality].values())[cause - 2].spoil(image, rng)
    saved = io.BytesIO()
    # A camera adds its noise after the optics, so a real blurred picture is not smooth.
    image = add_noise(image, rng.uniform(0, 2.5) * (rng.random() < 0.7), rng)
    image.save(saved, "JPEG", quality=int(rng.integers(70, 98)))
    return prepare(decode(saved.getvalue()), recipe.preprocessing).pixels


@torch.no_grad()
def _summarise(encoder: Encoder, pixels: Pixels) -> Tensor:
    summary: Tensor = encoder(torch.tensor(pixels[None]))[1]
    return summary


def fit_gate(examples: Examples, recipe: Recipe) -> Gate:
    torch.manual_seed(recipe.schedule.seed)
    gate = Gate(
        examples, 2 + len(DEFECTS[recipe.modality]), colour=recipe.preprocessing.mode == "RGB"
    )
    optimiser = torch.optim.AdamW(gate.parameters(), 2e-3, weight_decay=0.5)
    steps = 1500
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        drawn = torch.randint(len(examples.causes), (128,))
        logits = gate.logits(examples.summaries[drawn])
        F.cross_entropy(logits, examples.causes[drawn], label_smoothing=0.02).backward()
        optimiser.step()
        optimiser.zero_grad()
        decay.step()
    return gate.eval()


def unfitted_checks(recipe: Recipe) -> tuple[Check, ...]:
    """One for each of the gate's scores. `with_limits` sets their limits."""
    unknown = _NOT_A_RETINA.format(_KINDS[recipe.modality])
    return (
        Check(cause="foreign", status="unsupported", detail=unknown, limit=0),
        *(
            Check(cause=cause, status="ungradable", detail=defect.detail, limit=0)
            for cause, defect in DEFECTS[recipe.modality].items()
        ),
        Check(cause="unfamiliar", status="unsupported", detail=unknown, limit=0),
        *(_COLOUR_CHECKS if recipe.preprocessing.mode == "RGB" else []),
    )


def with_limits(
    checks: tuple[Check, ...], scores: Scores, settings: GateSettings
) -> tuple[Check, ...]:
    """Set the limits from the served gate's scores of the validation images."""
    column = {check.cause: scores[:, index] for index, check in enumerate(checks)}
    defects = [check.cause for check in checks if check.status == "ungradable"]
    worst = np.max([column[cause] for cause in defects], axis=0)
    limits: dict[str, float] = dict.fromkeys(
        defects, max(float(np.quantile(worst, 1 - settings.refused)), 0)
    ) | {
        "foreign": max(float(np.quantile(column["foreign"], 0.99)) + settings.foreign_margin, 0),
        "unfamiliar": np.quantile(column["unfamiliar"], 0.99) + np.log(settings.distance_margin),
    }
    if "false_colour" in column:
        limits["false_colour"] = 1.1 * float(np.quantile(column["false_colour"], 0.99))
    return tuple(
        check.model_copy(update={"limit": round(float(limits.get(check.cause, check.limit)), 4)})
        for check in checks
    )
