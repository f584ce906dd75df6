"""A study together with all that its documents are made from."""

from dataclasses import dataclass, field

from maculens.analysis.referral import worth_saying
from maculens.analysis.results import Analysis, Finding
from maculens.analysis.study import Instance, Study
from maculens.bundle.vocabulary import Vocabulary
from maculens.documents.maps import Canvas
from maculens.imaging.header import Header


@dataclass
class Image:
    instance: Instance
    header: Header
    vocabulary: Vocabulary | None = None
    canvases: dict[int, Canvas] = field(default_factory=dict)
    """Small copies of the frames that its result refers to, by their numbers."""
    whole: bool = True
    """Its result's frame numbers are this file's: it is no part of a volume, nor half of a file."""

    @property
    def result(self) -> Analysis | None:
        return self.instance.result

    def concerning(self) -> list[Finding]:
        """The findings that its referral rests on, the deciding one first."""
        if not (self.result and self.result.diagnosis and self.vocabulary):
            return []
        findings = self.result.findings
        sure, unsure = worth_saying(findings, self.vocabulary)
        return [findings[name] for name in sure + unsure]

    @property
    def shown_frame(self) -> int:
        maps = (finding.map.frame for finding in self.concerning() if finding.map)
        return next(maps, None) or min(self.canvases, key=lambda n: n == 1, default=1)

    def captioned(self, words: str, frame: int) -> str:
        return f"{words}, B-scan {frame}" if self.result and self.result.frames else words


@dataclass(frozen=True)
class Visit:
    study: Study
    header: Header
    """The patient's and the study's attributes."""
    images: list[Image]
    """One for each of the study's instances."""

    @property
    def models(self) -> list[str]:
        used = (image.result.model for image in self.images if image.result)
        return sorted({f"{m.name} {m.version} {m.sha256[:12]}" for m in used if m})
