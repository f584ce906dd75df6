"""From B-scans to an eye. A single image is a volume of one.

A finding counts as far as two neighbouring B-scans both show it: one stray slice condemns no eye,
and a lesion that spans two is not lost. Only the best evidence so far is kept, so memory does not
grow with the volume.
"""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import groupby

from maculens.analysis.decisions import diagnose, refer, refer_unread
from maculens.analysis.frames import FrameReading
from maculens.analysis.results import Finding, Frame
from maculens.bundle.manifest import Check
from maculens.bundle.vocabulary import NORMAL, Vocabulary
from maculens.documents.maps import render_preview

# With fewer B-scans they lie too far apart to confirm each other, and each one counts.
DENSE = 10
UNREAD_RUN = 2
UNREAD_SHARE = 0.1
PREVIEW_SIDE = 640
Rank = tuple[float, ...]


class Volume:
    def __init__(
        self,
        readings: Iterable[FrameReading],
        count: int,
        vocabulary: Vocabulary,
        *,
        previews: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._best: dict[str, Rank] = {}
        self._failures: Counter[Check] = Counter()
        self.frames: list[Frame] = []
        self.evidence: dict[str, FrameReading] = {}
        """For each finding, the frame that speaks for the eye."""
        self.deciding: list[int] = []
        neighbours: deque[FrameReading] = deque(maxlen=2 if count >= DENSE else 1)
        for reading in readings:
            self.frames.append(self._summary(reading))
            if previews and count > 1:
                self.frames[-1].preview = render_preview(reading.picture, PREVIEW_SIDE)
            if reading.failed:
                self._failures[reading.failed] += 1
                continue
            neighbours.append(reading)
            if len(neighbours) == neighbours.maxlen:
                self._weigh(neighbours)

    @property
    def findings(self) -> dict[str, Finding]:
        return {name: reading.findings[name] for name, reading in self.evidence.items()}

    @property
    def incomplete(self) -> bool:
        """Whether so much went unread that disease could hide in it."""
        unread = [frame.status != "ok" for frame in self.frames]
        longest = max(sum(run) for _, run in groupby(unread))
        return longest >= UNREAD_RUN or sum(unread) > UNREAD_SHARE * len(unread)

    def refusal(self) -> Check | None:
        """Why the whole gets no diagnosis, if it gets none."""
        if not self.incomplete:
            return None
        failed, times = self._failures.most_common(1)[0]
        if failed.status == "unsupported" and times > 0.75 * len(self.frames):
            return failed
        if self.evidence and "disease" in refer(self.findings, self._vocabulary).reasons:
            return None
        if len(self.frames) == 1:
            return failed
        detail = (
            f"{self._failures.total()} of the {len(self.frames)} B-scans could not be read, "
            "and disease could hide in them. Repeat the scan."
        )
        return Check(cause="unread_frames", status="ungradable", detail=detail, limit=0)

    def _weigh(self, neighbours: deque[FrameReading]) -> None:
        for name in self._vocabulary.findings:
            ranks = [self._rank(reading, name) for reading in neighbours]
            if (weakest := min(ranks)) > self._best.get(name, ()):
                self._best[name] = weakest
                self.evidence[name] = neighbours[ranks.index(weakest)]
                if name in self._vocabulary.classes:
                    self.deciding = [reading.number for reading in neighbours]

    def _rank(self, reading: FrameReading, name: str) -> Rank:
        """How strongly a frame shows disease. All classes rank alike, so one frame gives them."""
        classes, findings = self._vocabulary.classes, reading.findings
        if name not in classes:
            return (findings[name].probability,)
        diseases = [
            (
                True,
                label.priority == "urgent" and not findings[n].uncertain,
                findings[n].probability,
            )
            for n, label in classes.items()
            if n != NORMAL and findings[n].present
        ]
        margin = max(findings[n].threshold - findings[n].confidence for n in classes)
        return max(diseases, default=(False, False, margin))

    def _summary(self, reading: FrameReading) -> Frame:
        if failed := reading.failed:
            referral = refer_unread(failed.status)
            return Frame(
                frame=reading.number, status=failed.status, cause=failed.cause, referral=referral
            )
        return Frame(
            frame=reading.number,
            status="ok",
            diagnosis=diagnose(reading.findings, self._vocabulary),
            probabilities={name: f.probability for name, f in reading.findings.items()},
            referral=refer(reading.findings, self._vocabulary),
        )
