"""A bundle's `manifest.json`: all that differs between models."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from maculens.bundle.vocabulary import Name, Record, Vocabulary
from maculens.imaging.header import Modality
from maculens.imaging.preparation import Preprocessing

DISC_CENTRED, UNKNOWN_DISEASE = "disc_centred", "unknown_disease"
# "Moderate or worse" is not any retinopathy, and drusen anywhere are not macular drusen.
_WRONG_CODES = (("classes", "dr", "4855003", None), ("lesions", "drusen", "247154004", "247153005"))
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
    caution: float = Field(default=0.5, ge=0, le=0.5)
    """An answer's confidence is this quantile of the passes' support for it: 0.5 is the median."""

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
    """One score of `gate.onnx`. Above `limit`, the picture has this status.

    One with the status `ok` is still read: its cause is `disc_centred` or `unknown_disease`.
    """

    cause: Name
    status: Literal["ok", "ungradable", "unsupported"]
    detail: str
    limit: float
    refer: bool = False
    """A retake would not help, as with a cataract."""


class Source(Record):
    credit: str
    terms: str


class Manifest(Record):
    format: Literal[1, 2, 3]
    """2 adds fields whose defaults are what 1 meant. In 3, an explanation may read the trunk."""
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
    plain_disease: dict[str, Probability] = {}
    """The confidence from which a finding is reported even in an ungradable picture."""
    checksums: dict[Graph, str]
    sources: dict[str, Source] = {}
    training: dict[str, Any] = {}
    calibration: dict[str, Any] = {}
    quality: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _correct_codes(cls, fields: Any) -> Any:
        """Format 1 fundus bundles gave two findings the codes of other things."""
        with suppress(KeyError, TypeError):
            if (fields["format"], fields["modality"]) == (1, "fundus"):
                for kind, name, wrong, right in _WRONG_CODES:
                    label = fields["vocabulary"][kind].get(name, {})
                    if (label.get("code") or {}).get("value") == wrong:
                        label["code"] = right and {"scheme": "SCT", "value": right}
        return fields

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        findings = set(self.vocabulary.findings)
        if set(self.thresholds) != findings:
            raise ValueError("thresholds must name each finding")
        if not {*self.maps, *self.plain_disease} <= findings:
            raise ValueError("maps and plain_disease must name findings")
        graphs = {"trunk.onnx", "head.onnx", *(["gate.onnx"] if self.gate else [])}
        if missing := graphs - set(self.checksums):
            raise ValueError(f"checksums lack {', '.join(sorted(missing))}")
        return self
