"""What a model can say: its labels and what each one means."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

Modality = Literal["fundus", "oct"]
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


class ClassLabel(Label):
    signs: tuple[str, ...] = ()
    """The lesions that raise this class."""
    catch_all: bool = False
    """Among independent classes: any abnormality, reported as the diagnosis `other`."""


class Vocabulary(Record):
    exclusive: bool
    classes: dict[Name, ClassLabel]
    lesions: dict[Name, Label] = {}
    not_assessed: tuple[Name, ...] = ()

    @property
    def findings(self) -> dict[str, Label]:
        """Classes, then lesions: the order of every score that a model gives."""
        return {**self.classes, **self.lesions}

    @property
    def rivals(self) -> int:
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
        return self
