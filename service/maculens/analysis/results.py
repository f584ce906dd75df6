"""What a caller asks for and what comes back: the types behind the OpenAPI file."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from maculens.bundle.vocabulary import Priority
from maculens.errors import RequestError
from maculens.imaging.header import Laterality, Modality

NOTICE = "For research use. Not a medical device."
Status = Literal["ok", "ungradable", "unsupported"]
Reason = Literal["disease", "uncertain", "ungradable", "unsupported", "incomplete"]
Action = Literal["urgent", "refer", "review", "retake", "none"]  # in a worklist's order
Scope = Literal["photograph", "b_scan", "volume"]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    modality: Literal["auto", "fundus", "oct"] = Field(
        default="auto", description="A picture that is plainly of the other kind gets no diagnosis."
    )
    passes: int | None = Field(
        default=None,
        ge=10,
        le=1000,
        description="MC-dropout samples for intervals and histograms; the bundle's by default.",
    )
    maps: Literal["raw", "overlay", "none"] = Field(
        default="raw", description="`overlay` also draws each map on the image."
    )
    explain: bool = Field(
        default=False, description="Adds a Deep Taylor heat map of the diagnosis."
    )
    histograms: bool = Field(default=False, description="Adds the distribution of the passes.")
    preview: bool = Field(default=False, description="Adds the upright image, as a JPEG.")
    laterality: Laterality | None = Field(default=None, description="The eye: left or right.")
    model: str | None = Field(default=None, description="A bundle's name.")


class ActivationMap(BaseModel):
    png: str = Field(description="Base64 greyscale PNG. A pixel's value / 255 is a probability.")
    box: tuple[int, int, int, int] = Field(
        description="Left, top, right and bottom of what the map covers, in the upright original."
    )
    peak: tuple[int, int] | None = Field(description="x and y; null for an absent finding.")
    frame: int | None = Field(default=None, description="In a volume, the B-scan that it is of.")
    overlay: str | None = Field(default=None, description="Base64 JPEG of the map on the image.")


class Explanation(ActivationMap):
    png: str = Field(description="Base64 greyscale PNG of relevance, scaled for each image.")
    label: str = Field(description="The class explained: the likeliest, where none is present.")


class Finding(BaseModel):
    display: str
    probability: float = Field(description="The median over the bundle's calibrated passes.")
    interval: tuple[float, float] = Field(description="The central 90% of the passes.")
    cutoff: float | None = Field(
        description="Null among exclusive classes: the highest is present."
    )
    present: bool
    confidence: float = Field(description="The support for that answer, present or absent.")
    threshold: float
    uncertain: bool = Field(description="The confidence is below the threshold.")
    refer: bool = Field(description="It is referable, and present or uncertain.")
    map: ActivationMap | None = None
    histogram: list[int] | None = Field(default=None, description="20 equal bins from 0 to 1.")


class Diagnosis(BaseModel):
    label: str
    display: str
    probability: float
    uncertain: bool = Field(description="It is only possible, and `display` says so.")
    supported_by: list[str] = Field(description="The present lesions that raise this diagnosis.")


class Grade(BaseModel):
    display: str
    value: int
    name: str
    uncertain: bool


class Referral(BaseModel):
    required: bool
    action: Action
    title: str = Field(description="The action, in words.")
    sentence: str = Field(description="What set the action.")
    priority: Priority
    reasons: list[Reason]
    findings: list[str] = Field(description="The findings whose `refer` flag is set.")
    _parts: tuple[str, ...] = PrivateAttr(())
    _urgent: frozenset[str] = PrivateAttr(frozenset())

    @property
    def parts(self) -> tuple[str, ...]:
        """What `sentence` was put together from."""
        return self._parts or (self.sentence,)

    @property
    def urgent_news(self) -> frozenset[str]:
        """The urgent findings that lead its sentence."""
        return self._urgent

    def urged_by(self, names: Iterable[str]) -> Self:
        self._urgent = frozenset(names)
        return self

    def say(self, parts: Iterable[str]) -> Self:
        self._parts = tuple(parts)
        self.sentence = " ".join(self._parts)
        return self


class SourceImage(BaseModel):
    sha256: str
    width: int
    height: int
    sop_instance_uid: str | None = None


class ModelIdentity(BaseModel):
    name: str
    version: str
    sha256: str = Field(description="Covers the thresholds as well as the weights.")


class Frame(BaseModel):
    frame: int = Field(description="Counted from 1.")
    status: Status
    cause: str | None = None
    laterality: Laterality | None = Field(default=None, description="If the frames' eyes differ.")
    diagnosis: Diagnosis | None = None
    probabilities: dict[str, float] = {}
    referral: Referral
    preview: str | None = None


class Analysis(BaseModel):
    status: Status
    cause: str | None = Field(
        default=None, description="A stable word for why it could not be read in full."
    )
    detail: str | None = Field(default=None, description="The cause, and what to do about it.")
    modality: Modality | None = None
    scope: Scope | None = None
    laterality: Laterality | None = None
    shows_macula: bool | None = Field(
        default=None, description="False for a photograph of the disc or the periphery."
    )
    source: SourceImage
    model: ModelIdentity | None = None
    passes: int = 0
    diagnosis: Diagnosis | None = None
    classes: dict[str, Finding] = {}
    lesions: dict[str, Finding] = {}
    grades: dict[str, Grade] = {}
    not_assessed: list[str] = []
    referral: Referral
    notes: list[str] = Field(default=[], description="What a reader must know beside the referral.")
    explanation: Explanation | None = None
    frames: list[Frame] | None = Field(default=None, description="Each B-scan of a volume.")
    deciding_frames: list[int] | None = Field(
        default=None, description="The B-scans that a volume's answer rests on."
    )
    deciding_finding: str | None = Field(default=None, description="The one that set the action.")
    preview: str | None = Field(default=None, description="Base64 JPEG of the first frame.")
    notice: str = NOTICE

    @property
    def findings(self) -> dict[str, Finding]:
        return self.classes | self.lesions


class Problem(BaseModel):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable: branch on this.")
    detail: str = Field(description="The cause, and what to do about it.")

    @classmethod
    def of(cls, error: RequestError) -> "Problem":
        return cls(
            title=status_title(error.status),
            status=error.status,
            code=error.code,
            detail=str(error),
        )


def status_title(status: int) -> str:
    # Python renamed these two in 3.13, and the OpenAPI file must not depend on the interpreter.
    renamed = {413: "Content Too Large", 422: "Unprocessable Content"}
    return renamed.get(status, HTTPStatus(status).phrase)
