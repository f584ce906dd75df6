"""A recipe: everything that defines a training run, read from a TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from maculens.errors import TrainingError
from maculens.evaluation.calibration import Policy
from maculens.imaging.preparation import Preprocessing
from maculens.inference.manifest import Source
from maculens.inference.vocabulary import Modality, Name, Record, Vocabulary

SHIPPED = Path(__file__).parent / "recipes"
# The parts of a recipe that shape the weights. The rest may change between two runs of a folder.
LEARNING = {
    "preprocessing",
    "network",
    "schedule",
    "augmentation",
    "crops",
    "composites",
    "assumptions",
}
Share = Annotated[float, Field(ge=0, le=1)]


class Architecture(Record):
    trunk: str
    pretrained: bool = True
    stages: tuple[int, ...] = Field(min_length=1)
    """The trunk's feature levels that feed the head. The first sets the maps' resolution."""
    local_contrast: bool = False
    local_lesions: bool = False
    """Keeps the coarser levels, which blur a map, out of the channels that lesion maps read."""
    width: PositiveInt = 256
    dropout: float = Field(0.3, ge=0, lt=1)
    top_k: PositiveInt = 4
    """How many of a map's highest cells are averaged: 1 is max pooling."""
    diagnosis: Literal["fc", "max"] = "fc"
    class_maps: bool = True
    drop_path: Share = 0


class Schedule(Record):
    seed: int = 0
    epochs: PositiveInt
    batch: PositiveInt = 12
    trunk_rate: PositiveFloat = 3e-4
    head_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.05
    frozen: re.Pattern[str] | None = None
    """Parameters whose name holds a match keep their pretrained values."""
    averaging: Share = 0.995
    smoothing: Share = 0.02
    lesion_smoothing: Share = 0
    """A network meets this by lifting the empty background of its lesion maps."""
    spread_k: PositiveInt | None = None
    """Also asks this many cells of a lesion's map to agree with the image's label."""
    compile: bool = False


class Augmentation(Record):
    rotation: NonNegativeFloat = 10
    zoom: Share = 0.1
    stretch: Share = 0.1
    shift: Share = 0.05
    vertical_flip: bool = False
    effects: dict[
        Literal["tone", "colour", "shading", "aperture", "resolution", "noise", "symbol", "bend"],
        Share,
    ] = {}
    """The chance of each effect."""


class Crops(Record):
    """Small crops of training images, labelled by whether a lesion's mask falls inside."""

    size: PositiveInt
    count: PositiveInt
    weight: PositiveFloat = 1


class Maps(Record):
    """How the served maps differ from those that are pooled."""

    halo: Share = 0
    """The share of a map that is a blur of it, to cover a lesion's fainter edge."""
    temperature: PositiveFloat = 1
    """Divides the logits: overconfident ones round a faint lesion to zero in 8 bits."""


class Assumption(Record):
    """Labels for the blanks of training rows whose `source_label` matches."""

    source_label: re.Pattern[str]
    labels: dict[str, Share]


class GateSettings(Record):
    examples: PositiveInt = 5000
    doubtful: re.Pattern[str] | None = None
    """Images whose `source_label` holds a match are often unreadable, and are not learned from."""
    refused: Share = 0.01
    """The share of the validation images that may be called ungradable."""
    foreign_margin: NonNegativeFloat = 2
    """Log-odds of "foreign" allowed beyond 99% of the validation images, for other devices."""
    distance_margin: PositiveFloat = 1.6
    """How many times further out than 99% of the validation images a picture may lie."""


class Recipe(Record):
    name: Name
    version: str
    modality: Modality
    passes: PositiveInt = 100
    preprocessing: Preprocessing
    vocabulary: Vocabulary
    network: Architecture
    schedule: Schedule
    augmentation: Augmentation = Augmentation()
    crops: Crops | None = None
    maps: Maps = Maps()
    composites: Share = 0
    """The chance that a healthy photograph gets a few of another's masked lesions."""
    assumptions: tuple[Assumption, ...] = ()
    gate: GateSettings | None = GateSettings()
    calibration: Policy = Policy()
    sources: dict[str, Source] = {}
    limits: tuple[str, ...] = ()
    """What the model card must say was not validated."""

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        vocabulary, network = self.vocabulary, self.network
        if network.diagnosis == "max" and (network.class_maps or vocabulary.exclusive):
            raise ValueError("a Max diagnosis needs independent classes and class_maps = false")
        if not network.class_maps and not all(c.signs for c in vocabulary.classes.values()):
            raise ValueError("with class_maps = false, each class needs its signs")
        for assumption in self.assumptions:
            if unknown := set(assumption.labels) - set(vocabulary.findings):
                raise ValueError(f"an assumption names no finding: {sorted(unknown)}")
        return self


def read_recipe(source: str) -> Recipe:
    """Read a TOML file, or the shipped recipe of that name."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}

    def fields_of(path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            fields = tomllib.load(file)
        base = fields.pop("extends", None)
        return _merged(fields_of(shipped.get(base, path.parent / base)), fields) if base else fields

    try:
        return Recipe.model_validate(fields_of(shipped.get(source, Path(source))))
    except OSError as error:
        raise TrainingError(
            f"Recipe {source}: {error.strerror}. The shipped ones are {', '.join(sorted(shipped))}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"Recipe {source}: {error}") from None


def _merged(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes
