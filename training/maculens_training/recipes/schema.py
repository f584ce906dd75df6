"""A recipe: everything that defines a training run, read from a TOML file."""

import re
import tomllib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from maculens.bundle.manifest import Source
from maculens.bundle.vocabulary import Name, Record, Vocabulary
from maculens.datasets.cases import Selection
from maculens.datasets.sheets import Split
from maculens.errors import TrainingError
from maculens.imaging.header import Modality
from maculens.imaging.preparation import Preprocessing
from maculens.validation.policy import Policy

SHIPPED = Path(__file__).parent
# The parts of a recipe that shape the weights. A change to the rest trains nothing again.
LEARNING = {
    "preprocessing",
    "network",
    "schedule",
    "augmentation",
    "crops",
    "outlines",
    "beside_fovea",
    "composites",
    "anomalies",
    "assumptions",
}
Share = Annotated[float, Field(ge=0, le=1)]
Effect = Literal[
    "tone",
    "tint",
    "colour",
    "shading",
    "glare",
    "aperture",
    "resolution",
    "shrink",
    "noise",
    "denoise",
    "palette",
    "symbol",
    "bend",
    "closer",
    "speckle",
]


class Architecture(Record):
    trunk: str
    """A timm model. Empty, for a dense head that reads the pixels."""
    trunk_options: dict[str, Any] = {}
    pretrained: bool = True
    stages: tuple[int, ...] = Field((0,), min_length=1)
    """The trunk's feature levels that feed the head. The first sets the maps' resolution."""
    head: Literal["maps", "plain_maps", "dense"] = "maps"
    """`plain_maps` is the published A+L head: no projection, and an unconstrained FC layer."""
    local_contrast: bool = False
    local_lesions: bool = False
    """Keeps the coarser levels, which blur a map, out of the channels that lesion maps read."""
    width: PositiveInt = 256
    dropout: float = Field(0.3, ge=0, lt=1)
    context: NonNegativeInt = 0
    """The width of a hidden layer on the pooled features, whose logits are added to the maps'.

    It weighs the image as a whole, and puts a non-linearity after the dropout.
    """
    top_k: PositiveInt = 4
    """How many of a map's highest cells are averaged: 1 is max pooling."""
    diagnosis: Literal["fc", "max"] = "fc"
    class_maps: bool = True
    drop_path: Share = 0
    expansions: tuple[PositiveInt, ...] = ()
    """What pruning has left of each inverted residual block. A start brings its own."""
    blocks: tuple[PositiveInt, ...] = ()
    """Dense head: the width of each block of two convolutions and a pooling."""
    block_dropout: float = Field(0, ge=0, lt=1)
    grid: PositiveInt | None = None
    """Dense head: the side that the features are pooled to."""
    dense: tuple[PositiveInt, ...] = ()
    """Dense head: the width of each hidden layer, which `dropout` follows."""


class Schedule(Record):
    seed: int = 0
    epochs: PositiveInt
    batch: PositiveInt = 12
    trunk_rate: PositiveFloat = 3e-4
    head_rate: PositiveFloat = 2e-3
    constant_rate: bool = False
    """In place of a warm-up and a cosine decay."""
    clip: NonNegativeFloat = 2
    """The longest gradient; 0 for no limit."""
    balanced: bool = True
    """Draws rare classes and sources more often. Otherwise an epoch shows each image once."""
    balance: Share = 0.5
    """0 draws each source's classes as often as they occur, and 1 draws them all alike."""
    favour: dict[str, PositiveFloat] = {}
    """A further factor on the chance of a source's images, or of those with a finding."""
    emphasis: dict[str, PositiveFloat] = {}
    """A finding's weight in the loss."""
    weight_decay: NonNegativeFloat = 0.05
    frozen: re.Pattern[str] | None = None
    """Parameters whose name holds a match keep their pretrained values."""
    frozen_statistics: bool = False
    """Batch normalisation keeps its means and variances, which a small batch would shake."""
    averaging: Share = 0.995
    smoothing: Share = 0.02
    wrong_labels: float = Field(0, ge=0, lt=0.5)
    """The share of yes-or-no labels taken to be wrong. One that is far less likely is let go."""
    lesion_smoothing: Share = 0
    """A network meets this by lifting the empty background of its lesion maps."""
    spread_k: PositiveInt | None = None
    """Also asks this many cells of a lesion's map to agree with the image's label."""
    blends: Share = 0
    """With a teacher: the share of images that are overlaid with another."""
    second_view: PositiveFloat | None = None
    """After pruning: the logits to learn are a mean with those of a mirror image of this scale."""
    compile: bool = False


class Pruning(Record):
    """After training, the trunk loses channels, and then learns to answer as it did before."""

    expansions: tuple[PositiveInt, ...] = Field(min_length=1)
    """The most channels in each inverted residual block. Multiples of 16 waste no time on a CPU."""
    images: PositiveInt = 600
    """How many the channels are chosen on."""
    rounds: tuple[Schedule, ...] = Field(min_length=1)


class Augmentation(Record):
    rotation: NonNegativeFloat = 10
    zoom: Share = 0.1
    stretch: Share = 0.1
    shear: Share = 0
    shift: Share = 0.05
    vertical_flip: bool = False
    effects: dict[Effect, Share] = {}
    """The chance of each effect."""


class Crops(Record):
    """Small crops of training images, labelled by whether a lesion's mask falls inside."""

    size: PositiveInt | tuple[PositiveInt, ...]
    """Several sizes take turns."""
    count: PositiveInt
    sources: PositiveInt = 3
    """The images that one step's crops are cut from."""
    weight: PositiveFloat = 1

    def size_at(self, step: int) -> int:
        return self.size if isinstance(self.size, int) else self.size[step % len(self.size)]


class Outlines(Record):
    """Further images in each step, whose maps are held to their masks, cell by cell."""

    sources: PositiveInt = 3
    weight: PositiveFloat = 1


class Maps(Record):
    """How the served maps differ from those that are pooled."""

    halo: Share = 0
    """The share of a map that is a blur of it, to cover a lesion's fainter edge."""
    temperature: PositiveFloat = 1
    """Divides the logits: overconfident ones round a faint lesion to zero in 8 bits."""
    explained_level: NonNegativeInt | None = None
    """The trunk's level at which an explanation ends. Going on to the pixels doubles its cost."""


class Assumption(Selection):
    """Labels for the blanks of the rows that match. The first assumption to fill a blank wins."""

    labels: dict[str, Share] = {}
    unknown: tuple[str, ...] = ()
    """Findings whose labels in the table are set aside, and count as blank."""
    certain: bool = False
    """It follows from the makers' own labels, so calibration and the report use it too."""


class SoftLabels(Record):
    """A teacher's probabilities, for the blanks that no assumption fills."""

    teacher: str
    """A bundle's folder, or `fundus` or `oct`."""
    findings: tuple[str, ...]


class GateSettings(Record):
    examples: PositiveInt = 5000
    """Besides the graded images: ordinary, spoiled and foreign pictures."""
    doubtful: re.Pattern[str] | None = None
    """Images whose `source_label` holds a match are often unreadable, and are not learned from."""
    good: tuple[Selection, ...] = (Selection(where={"quality": re.compile("good")}),)
    poor: tuple[Selection, ...] = (Selection(where={"quality": re.compile("reject")}),)
    """Images that a grader passed, and that one rejected."""
    cataract: tuple[Selection, ...] = ()
    finds_disc: bool = False
    """Also learns which photographs are centred on the optic disc."""
    refused: Share = 0.01
    """The share of the validation images, or of the good ones, that may be called ungradable."""
    caught: Share = 1
    """The share of the rejected images that it is enough to refuse."""
    foreign_margin: NonNegativeFloat = 2
    """Log-odds of "foreign" allowed beyond 99% of the validation images, for other devices."""
    distance_margin: PositiveFloat = 1.6
    """How many times further out than 99% of the validation images a picture may lie."""
    unknown_margin: PositiveFloat | None = None
    """The same for a retina, beyond which it shows a disease that has no class."""


class Rows(Selection):
    """Which rows of a label table the recipe uses, and for what."""

    fit_on: tuple[Split, ...] = ("train",)
    calibrate_on: tuple[Split, ...] = ("val",)


class Recipe(Record):
    name: Name
    version: str
    modality: Modality
    passes: PositiveInt = 100
    """With 1, dropout is for training alone."""
    rows: Rows = Rows()
    preprocessing: Preprocessing
    vocabulary: Vocabulary
    network: Architecture
    schedule: Schedule
    augmentation: Augmentation = Augmentation()
    start_from: str | None = None
    """A checkpoint, a bundle, `fundus` or `oct`, which gives the first weights and nothing else."""
    keep_start: Share = 0
    """The share of the first weights that is mixed into the last. The two err in different ways."""
    pruning: Pruning | None = None
    soft_labels: SoftLabels | None = None
    teachers: tuple[str, ...] = ()
    """Recipes that are trained first. One that is named twice counts twice."""
    crops: Crops | None = None
    outlines: Outlines | None = None
    maps: Maps = Maps()
    composites: Share = 0
    """The chance that a healthy photograph gets a few of another's masked lesions."""
    beside_fovea: Share = 0
    """The chance that a healthy B-scan is redrawn as a slice that misses the fovea."""
    anomalies: Share = 0
    """The chance that a healthy B-scan gets a drawn disease, and teaches the catch-all class."""
    assumptions: tuple[Assumption, ...] = ()
    merged_lesions: dict[str, tuple[str, ...]] = {}
    """Lesions that count as one when `compare` scores another source."""
    gate: GateSettings | None = GateSettings()
    calibration: Policy = Policy()
    sources: dict[str, Source] = {}
    limits: tuple[str, ...] = ()
    """What the model card must say was not validated."""

    @field_validator(
        "gate", "crops", "outlines", "pruning", "soft_labels", "start_from", mode="before"
    )
    @classmethod
    def _switched_off(cls, value: Any) -> Any:
        return None if value is False else value  # TOML has no null

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        vocabulary, network = self.vocabulary, self.network
        if not network.trunk and network.head != "dense":
            raise ValueError("only a dense head can do without a trunk")
        if network.head == "dense":
            if network.class_maps or self.crops or self.outlines:
                raise ValueError(
                    "a dense head has no maps: set class_maps, crops and outlines to false"
                )
        elif network.diagnosis == "max" and (network.class_maps or vocabulary.exclusive):
            raise ValueError("a Max diagnosis needs independent classes and class_maps = false")
        elif not network.class_maps and not all(c.signs for c in vocabulary.classes.values()):
            raise ValueError("with class_maps = false, each class needs its signs")
        teaches_other = self.anomalies or (self.gate and self.gate.unknown_margin)
        if teaches_other and not (vocabulary.exclusive and vocabulary.catch_all):
            raise ValueError("anomalies and unknown_margin need an exclusive catch-all class")
        for assumption in self.assumptions:
            if unknown := {*assumption.labels, *assumption.unknown} - set(vocabulary.findings):
                raise ValueError(f"an assumption names no finding: {sorted(unknown)}")
        return self


def read_recipe(source: str, changes: Sequence[str] = ()) -> Recipe:
    """Read a TOML file, or the shipped recipe of that name. Each change is a line of TOML."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}

    def fields_of(path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            fields = tomllib.load(file)
        base = fields.pop("extends", None)
        return _merged(fields_of(shipped.get(base, path.parent / base)), fields) if base else fields

    try:
        fields = fields_of(shipped.get(source, Path(source)))
        return Recipe.model_validate(reduce(_merged, map(tomllib.loads, changes), fields))
    except OSError as error:
        raise TrainingError(
            f"Recipe {source}: {error.strerror}. The shipped ones are {', '.join(sorted(shipped))}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"Recipe {source}: {error}") from None


def _merged(base: Any, changes: Any) -> Any:
    """Tables merge key by key, and `false` in place of another kind of value removes it."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    merged = base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    removed = {k for k, v in changes.items() if v is False and not isinstance(base.get(k, v), bool)}
    return {key: value for key, value in merged.items() if key not in removed - {"gate"}}
