"""One picture, from a bundle's scores to its findings or its refusal."""

from dataclasses import dataclass, field

from maculens.analysis.decisions import Findings, decide_findings
from maculens.analysis.referral import merged, refer, referral
from maculens.analysis.results import Options, Referral
from maculens.bundle.manifest import DISC_CENTRED, UNKNOWN_DISEASE, Check, Manifest
from maculens.bundle.model import Samples
from maculens.bundle.sampling import Scores, to_probabilities
from maculens.imaging.source import Refusal

PLAINLY_FOREIGN = 4  # logits over a limit: half of a real retina can lie a little over it


@dataclass(frozen=True)
class Verdict:
    """A refusal, or findings. It has both where disease is plain in a poor picture."""

    referral: Referral
    refusal: Refusal | None = None
    findings: Findings = field(default_factory=dict)
    passes: int = 0
    off_macula: bool = False


def refer_unread(refusal: Refusal) -> Referral:
    return referral("refer" if refusal.refer else "retake", refusal.detail, [refusal.status])


def refused(refusal: Refusal) -> Verdict:
    return Verdict(refer_unread(refusal), refusal)


def judge(
    samples: Samples, manifest: Manifest, asked: Options, plain_fault: Refusal | None = None
) -> Verdict:
    """`plain_fault` is what was found before the model ran. Such a picture is never cleared."""
    if plain_fault and not plain_fault.unless_referred:
        far = raised_checks(samples.gate_scores - PLAINLY_FOREIGN, manifest)
        foreign = [c for c in far if c.status == "unsupported" and plain_fault.only_of_a_retina]
        return refused(_refusal(foreign[0]) if foreign else plain_fault)
    raised = raised_checks(samples.gate_scores, manifest)
    refusal = next((_refusal(check) for check in raised if check.status != "ok"), None)
    noted = {check.cause for check in raised if check.status == "ok"}
    may_show_disease = manifest.plain_disease and not any(c.status == "unsupported" for c in raised)
    if refusal and not may_show_disease:
        return refused(refusal)
    passes = min(asked.passes or manifest.sampling.passes, len(samples.logits))
    probabilities = to_probabilities(samples.logits, manifest)
    if UNKNOWN_DISEASE in noted:
        probabilities = _as_unknown(probabilities, manifest)
    findings = decide_findings(probabilities, manifest, passes=passes, histograms=asked.histograms)
    answer = refer(findings, manifest.vocabulary)
    if refusal:
        plain = manifest.plain_disease.items()
        if not any(findings[n].present and findings[n].confidence >= least for n, least in plain):
            return refused(refusal)
        answer = merged([answer, refer_unread(refusal)])
    if plain_fault and not answer.required:
        return refused(plain_fault)
    return Verdict(answer, refusal, findings, passes, DISC_CENTRED in noted)


def raised_checks(scores: Scores, manifest: Manifest) -> list[Check]:
    """Those over their limits, the furthest first.

    Being foreign counts twice, since quality was learned on retinas, and means little without one.
    """
    excess = [
        ((score - c.limit) * (2 if c.status == "unsupported" else 1), c)
        for score, c in zip(scores.tolist(), manifest.gate, strict=True)
    ]
    return [check for over, check in sorted(excess, key=lambda pair: -pair[0]) if over > 0]


def _refusal(check: Check) -> Refusal:
    assert check.status != "ok"
    return Refusal(check.cause, check.status, check.detail, check.refer)


def _as_unknown(probabilities: Scores, manifest: Manifest) -> Scores:
    """Unlike any class that was learned: `other` takes just over half from each of them."""
    changed = probabilities.copy()
    for index, label in enumerate(manifest.vocabulary.classes.values()):
        changed[:, index] = 0.45 * changed[:, index] + 0.55 * label.catch_all
    return changed
