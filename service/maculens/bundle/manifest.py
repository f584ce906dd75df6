"""A bundle's `manifest.json`: all that differs between models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from maculens.bundle.vocabulary import Modality, Name, Record, Vocabulary
from maculens.imaging.preparation import Preprocessing

FORMAT = 1
Probability = Annotated[float, Field(ge=0, le=1)]
Graph = Literal["trunk.onnx", "head.onnx", "gate.onnx", "relevance.onnx"]


class Dropout(Record):
    """One mask input of the head: `shape` for each pass, holding 0 or 1 / (1 - rate)."""

    input: str
    shape: tuple[PositiveInt, ...]
    rate: float = Field(gt=0, lt=1)


class Sampling(Record):
    passes: PositiveInt
    """The count that the thresholds were fitted with, and so that decisions are taken with."""
    chunk: PositiveInt = 100
    seed: NonNegativeInt = 0
    dropout: tuple[Dropout, ...] = ()

    @model_validator(mode="after")
    def _check_passes(self) -> Self:
        if bool(self.dropout) != (self.passes > 1):
            raise ValueError("passes must be 1 without dropout, and more with it")
        return self


class Thresholds(Record):
    """How one finding's logits become a probability, and the probability a decision."""

    scale: PositiveFloat = 1
    bias: float = 0
    cutoff: Probability = 0.5
    present: Probability = 0.5
    """The confidence below which the answer "present" is uncertain."""
    absent: Probability = 0.5


class Check(Record):
    """One score of `gate.onnx`. Above `limit` the picture gets no diagnosis."""

    cause: Name
    status: Literal["ungradable", "unsupported"]
    detail: str
    limit: float


class Source(Record):
    credit: str
    terms: str


class Manifest(Record):
    format: Literal[1]
    name: Name
    version: str
    modality: Modality
    preprocessing: Preprocessing
    vocabulary: Vocabulary
    sampling: Sampling
    maps: tuple[str, ...]
    """The findings that have a map, in the head's order."""
    thresholds: dict[str, Thresholds]
    gate: tuple[Check, ...] = ()
    checksums: dict[Graph, str]
    sources: dict[str, Source] = {}
    training: dict[str, Any] = {}
    calibration: dict[str, Any] = {}
    quality: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        findings = set(self.vocabulary.findings)
        if set(self.thresholds) != findings:
            raise ValueError("thresholds must name each finding")
        if not set(self.maps) <= findings:
            raise ValueError("maps must name findings")
        graphs = {"trunk.onnx", "head.onnx", *(["gate.onnx"] if self.gate else [])}
        if missing := graphs - set(self.checksums):
            raise ValueError(f"checksums lack {', '.join(sorted(missing))}")
        return self
