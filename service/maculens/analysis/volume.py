"""From B-scans to a volume's answer. A single image is a volume of one.

A finding is confirmed by two neighbouring B-scans or by any three, so that one stray slice condemns
no eye. But a slice that plainly shows disease is never passed over: alone, it makes the volume
uncertain. Only the best evidence so far is kept, so memory does not grow with the volume.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from maculens.analysis import wording
from maculens.analysis.decisions import Findings, diagnose
from maculens.analysis.frames import Verdict, refer_unread, refused
from maculens.analysis.referral import concerns_in, merged, refer, worth_saying
from maculens.analysis.results import Finding, Frame
from maculens.bundle.runtime import Tensors
from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, Vocabulary
from maculens.imaging.preparation import Prepared
from maculens.imaging.source import Picture, Refusal

# With fewer B-scans they lie too far apart to confirm each other, and each one counts.
DENSE = 10
ANYWHERE = 3
UNREAD_RUN = 2
UNREAD_SHARE = 0.1
Rank = tuple[float, ...]
Ranked = tuple[Rank, "Slice"]


@dataclass(frozen=True, eq=False)
class Slice:
    """A frame's verdict, and what its maps are drawn from."""

    number: int
    verdict: Verdict
    picture: Picture
    prepared: Prepared | None = None
    maps: dict[str, Scores] = field(default_factory=dict)
    encoded: Tensors = field(default_factory=dict)
    """Kept only for an explanation."""


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    evidence: dict[str, Slice] = field(default_factory=dict)
    """For each finding, the slice that speaks for the whole."""
    deciding: list[int] = field(default_factory=list)


class _Evidence:
    """For one finding: the strongest slices, and the weaker of the strongest neighbours."""

    def __init__(self, *, dense: bool) -> None:
        self._dense = dense
        self._last: Ranked | None = None
        self._pair: list[Ranked] = []
        self.strongest: list[Ranked] = []

    def add(self, ranked: Ranked) -> None:
        self.strongest = sorted([*self.strongest, ranked], key=_rank, reverse=True)[:ANYWHERE]
        if self._last:
            pair = sorted([self._last, ranked], key=_rank, reverse=True)
            self._pair = max(self._pair, pair, key=lambda both: both[-1][0] if both else ())
        self._last = ranked

    def witnesses(self) -> list[Slice]:
        """The slices that agree best. The last is the weakest, and gives the figures."""
        group = self._pair if self._dense and self._pair else self.strongest[:1]
        rank, _ = self.strongest[-1]
        if len(self.strongest) == ANYWHERE and rank[0] and rank > group[-1][0]:
            group = self.strongest
        return [each for _, each in group]


def _rank(ranked: Ranked) -> Rank:
    return ranked[0]


class Volume:
    def __init__(self, count: int, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._dense = vocabulary, count >= DENSE
        self._each = {name: _Evidence(dense=self._dense) for name in vocabulary.findings}
        self._classes = _Evidence(
            dense=self._dense
        )  # they exclude each other, so one slice gives all
        self._refusals: Counter[Refusal] = Counter()
        self._first: Slice | None = None
        self._count = count
        self.frames: list[Frame] = []

    def add(self, piece: Slice) -> None:
        verdict = piece.verdict
        self._first = self._first or piece
        if self._count == 1:
            return
        self.frames.append(self._summary(piece))
        if verdict.refusal:
            self._refusals[verdict.refusal] += 1
        if findings := verdict.findings:
            for name, evidence in self._each.items():
                evidence.add(((_is_sure(findings[name]), findings[name].probability), piece))
            self._classes.add((self._gravity(findings), piece))

    def conclusion(self) -> Conclusion:
        assert self._first
        if self._count == 1:
            verdict = self._first.verdict
            evidence = dict.fromkeys(verdict.findings, self._first)
            return Conclusion(verdict, evidence)
        refusal = self._refusal()
        if refusal and (refusal.status == "unsupported" or not self._classes.strongest):
            return Conclusion(refused(refusal))
        found = self._found()
        if not refusal:
            return found
        if not any(f.present and f.refer for f in found.verdict.findings.values()):
            return Conclusion(refused(refusal))
        answer = merged([found.verdict.referral, refer_unread(refusal)])
        return replace(found, verdict=replace(found.verdict, referral=answer, refusal=refusal))

    def _found(self) -> Conclusion:
        vocabulary = self._vocabulary
        together = vocabulary.classes if vocabulary.exclusive else ()
        groups = {
            n: (self._classes if n in together else e).witnesses() for n, e in self._each.items()
        }
        evidence = {name: group[-1] for name, group in groups.items()}
        findings = {name: piece.verdict.findings[name] for name, piece in evidence.items()}
        lone = [
            name
            for name, each in self._each.items()
            if name != NORMAL and each.strongest[0][0][0] and not _is_sure(findings[name])
        ]
        diseased = [f.frame for f in self.frames if f.referral.action in ("urgent", "refer")]
        # Slices that show different diseases still confirm that there is one.
        stands = self._confirm(diseased) and not concerns_in(findings, vocabulary).sure
        for name in lone:
            groups[name] = [piece for rank, piece in self._each[name].strongest if rank[0]]
            evidence[name] = groups[name][0]
            own = evidence[name].verdict.findings
            findings[name] = own[name].model_copy(update={"uncertain": not stands})
            if name in together and NORMAL in together and findings[NORMAL].present:
                findings[NORMAL], evidence[NORMAL] = own[NORMAL], evidence[name]
        answer = refer(findings, vocabulary, () if stands else lone)
        first = worth_saying(findings, vocabulary).deciding
        deciding = sorted(piece.number for piece in groups[first or next(iter(groups))])
        if first:
            confirmed = stands or first not in lone
            shown = diseased if confirmed and _is_sure(findings[first]) else deciding
            answer.say([*answer.parts, wording.about_b_scans(shown, confirmed=confirmed)])
        passes = next(iter(evidence.values())).verdict.passes
        return Conclusion(Verdict(answer, None, findings, passes), evidence, deciding)

    def _confirm(self, diseased: list[int]) -> bool:
        read = [frame.frame in diseased for frame in self.frames if frame.diagnosis]
        neighbours = any(one and other for one, other in pairwise(read))
        return neighbours or len(diseased) >= (ANYWHERE if self._dense else 1)

    def _refusal(self) -> Refusal | None:
        """Why the whole is not cleared, if so much went unread that disease could hide in it."""
        unread = [frame.cause is not None for frame in self.frames]
        longest = max(sum(run) for _, run in groupby(unread))
        if longest < UNREAD_RUN and sum(unread) <= UNREAD_SHARE * len(unread):
            return None
        commonest, times = self._refusals.most_common(1)[0]
        sick = any(frame.referral.action in ("urgent", "refer") for frame in self.frames)
        if commonest.status == "unsupported" and times > 0.75 * len(unread) and not sick:
            return commonest
        detail = (
            f"{sum(unread)} of the {len(unread)} B-scans could not be read, "
            "and disease could hide in them. Repeat the scan."
        )
        return Refusal("unread_frames", "ungradable", detail)

    def _gravity(self, findings: Findings) -> Rank:
        classes = self._vocabulary.classes
        diseases = [
            (_is_sure(f), True, label.priority == "urgent" and not f.uncertain, f.probability)
            for name, label in classes.items()
            if name != NORMAL and (f := findings[name]).present
        ]
        margin = max(findings[name].threshold - findings[name].confidence for name in classes)
        return max(diseases, default=(False, False, False, margin))

    def _summary(self, piece: Slice) -> Frame:
        findings, refusal = piece.verdict.findings, piece.verdict.refusal
        return Frame(
            frame=piece.number,
            status=refusal.status if refusal and not findings else "ok",
            cause=refusal and refusal.cause,
            diagnosis=diagnose(findings, self._vocabulary) if findings else None,
            probabilities={name: finding.probability for name, finding in findings.items()},
            referral=piece.verdict.referral,
        )


def _is_sure(finding: Finding) -> bool:
    return finding.present and not finding.uncertain
