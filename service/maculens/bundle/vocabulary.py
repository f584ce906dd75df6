"""What a model can say: its labels and what each one means."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

Priority = Literal["none", "routine", "undetermined", "urgent"]  # in rising order
Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]*$", max_length=64)]

NORMAL = "normal"
OTHER = "other"


class Record(BaseModel):
    """Stored or configured data, in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Code(Record):
    scheme: str
    value: str


class Label(Record):
    display: str
    definition: str
    code: Code | None = None
    priority: Priority = "undetermined"
    referable: bool = True
    """False for a finding that is reported and sends nobody on, such as mild retinopathy."""


class ClassLabel(Label):
    signs: tuple[str, ...] = ()
    """The lesions that raise this class."""
    catch_all: bool = False
    """Any abnormality, or among exclusive classes any other. Its diagnosis is `other`."""


class Scale(Record):
    """A grade, read from findings that each mean "this grade or worse"."""

    display: str
    grades: tuple[str, ...]
    """What each grade is called, from 0."""
    steps: tuple[str, ...]
    """The finding for each grade from 1."""
    aliases: dict[str, tuple[int, int]] = {}
    """Other spellings in a label table, with the lowest and highest grade that each may mean."""


class Lookalikes(Record):
    """Classes that one image may not tell apart, and the words for that."""

    classes: tuple[str, ...]
    display: str


class Vocabulary(Record):
    exclusive: bool
    classes: dict[Name, ClassLabel]
    lesions: dict[Name, Label] = {}
    not_assessed: tuple[Name, ...] = ()
    scales: dict[Name, Scale] = {}
    lookalikes: tuple[Lookalikes, ...] = ()

    @property
    def findings(self) -> dict[str, Label]:
        """Classes, then lesions: the order of every score that a model gives."""
        return {**self.classes, **self.lesions}

    @property
    def catch_all(self) -> str | None:
        return next((name for name, label in self.classes.items() if label.catch_all), None)

    @property
    def exclusive_count(self) -> int:
        """How many findings, from the first, exclude each other."""
        return len(self.classes) if self.exclusive else 0

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [*self.classes, *self.lesions, *self.not_assessed]
        if len(set(names)) < len(names):
            raise ValueError("classes, lesions and not_assessed must not share a name")
        if len(self.classes) < 1 + self.exclusive:
            raise ValueError("there must be one independent class or two exclusive ones")
        for name, label in self.classes.items():
            if unknown := set(label.signs) - set(self.lesions):
                raise ValueError(f"the signs of {name} are not lesions: {sorted(unknown)}")
        for name, scale in self.scales.items():
            if not set(scale.steps) <= set(self.findings):
                raise ValueError(f"the steps of {name} are not findings")
            if len(scale.grades) != len(scale.steps) + 1:
                raise ValueError(f"{name} needs one more grade than it has steps")
        if not all(set(group.classes) <= set(self.classes) for group in self.lookalikes):
            raise ValueError("lookalikes must name classes")
        return self
