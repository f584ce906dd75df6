"""What is to be done: for findings, for a picture that went unread, and for several together."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

import numpy as np

from maculens.analysis import wording
from maculens.analysis.decisions import Findings, concerns
from maculens.analysis.results import Action, Reason, Referral
from maculens.bundle.vocabulary import NORMAL, Priority, Vocabulary

PRIORITIES: tuple[Priority, ...] = get_args(Priority)
ACTIONS: tuple[Action, ...] = get_args(Action)
MOST_NAMED = 3  # doubts in one sentence


class Concerns(NamedTuple):
    """Findings by name. In each list the one that weighs most comes first."""

    sure: list[str]
    unsure: list[str]

    @property
    def deciding(self) -> str | None:
        return next(iter(self.sure + self.unsure), None)


def concerns_in(findings: Findings, vocabulary: Vocabulary) -> Concerns:
    labels, catch_all = vocabulary.findings, vocabulary.catch_all
    flags = np.array([(findings[name].present, findings[name].uncertain) for name in labels]).T
    found, doubted = (
        [name for name, flag in zip(labels, each, strict=True) if flag]
        for each in concerns(flags[0], flags[1], vocabulary)
    )
    if doubted == [NORMAL]:  # what is feared is then the likeliest disease
        others = (name for name in vocabulary.classes if name != NORMAL)
        doubted = [max(others, key=lambda name: findings[name].probability)]

    def weight(name: str) -> tuple[bool, ...] | tuple[float, ...]:
        finding, named = findings[name], name != catch_all
        urgent = finding.present and labels[name].priority == "urgent"
        return urgent, named, finding.present, name in vocabulary.classes, finding.probability

    sure = [name for name in found if name not in doubted]
    unsure = [name for name in doubted if name != NORMAL]
    return Concerns(*(sorted(names, key=weight, reverse=True) for names in (sure, unsure)))


def refer(
    findings: Findings, vocabulary: Vocabulary, unconfirmed: Collection[str] = ()
) -> Referral:
    """`unconfirmed` findings are present on too few B-scans to count as disease."""
    sure, unsure = found = concerns_in(findings, vocabulary)
    if not sure and not unsure:
        return referral("none", wording.about_nothing(findings, vocabulary))
    labels = vocabulary.findings
    named = any(n in vocabulary.classes and n != vocabulary.catch_all for n in sure)
    # "Any abnormality" adds nothing to a disease that has been named.
    priorities = [labels[n].priority for n in sure if not (named and n == vocabulary.catch_all)]
    graver = (n for n in unsure if labels[n].priority != "routine" and n != vocabulary.catch_all)
    if not sure or any(graver):
        priorities.append("undetermined")
    priority = max(priorities, key=PRIORITIES.index)
    disease = any(findings[name].present and name not in unconfirmed for name in sure + unsure)
    reasons: dict[Reason, bool] = {"disease": disease, "uncertain": bool(unsure)}
    said = worth_saying(findings, vocabulary, found)
    return referral(
        "review" if not sure else "urgent" if priority == "urgent" else "refer",
        wording.about_findings(*said, findings, vocabulary),
        [reason for reason, holds in reasons.items() if holds],
        priority,
        [name for name, finding in findings.items() if finding.refer],
    ).urged_by(name for name in said.sure[:1] if labels[name].priority == "urgent")


def worth_saying(
    findings: Findings, vocabulary: Vocabulary, found: Concerns | None = None
) -> Concerns:
    sure, unsure = found or concerns_in(findings, vocabulary)
    said = _pruned(sure, [], findings, vocabulary)
    return Concerns(said, _pruned(unsure, said, findings, vocabulary)[:MOST_NAMED])


def _pruned(
    names: list[str], said: list[str], findings: Findings, vocabulary: Vocabulary
) -> list[str]:
    """Without `other` beside a name, a milder step beside a graver, or faint routine doubts."""
    milder = {
        step
        for scale in vocabulary.scales.values()
        for index, step in enumerate(scale.steps)
        if any(graver in names and findings[graver].present for graver in scale.steps[index + 1 :])
    }
    named = [n for n in names if n not in milder and n != vocabulary.catch_all]
    if said:
        return [
            n for n in named if findings[n].present or vocabulary.findings[n].priority == "urgent"
        ]
    # A likely abnormality says more than a faint doubt about one disease.
    general = [n for n in names if n == vocabulary.catch_all and findings[n].present]
    return named if any(findings[n].present for n in named) else general + named or names


def referral(
    action: Action,
    said: str | Sequence[str],
    reasons: Sequence[Reason] = (),
    priority: Priority | None = None,
    findings: Sequence[str] = (),
) -> Referral:
    priority = priority or ("none" if action == "none" else "undetermined")
    parts = [said] if isinstance(said, str) else [p for p in said if p != wording.NOT_ROUTINE]
    if (action, priority) == ("refer", "undetermined"):
        parts.append(wording.Aside(wording.NOT_ROUTINE))
    return Referral(
        required=action != "none",
        action=action,
        title=wording.TITLES[action],
        sentence="",
        priority=priority,
        reasons=list(reasons),
        findings=list(findings),
    ).say(parts)


def merged(referrals: Sequence[Referral], said: Sequence[str] = ()) -> Referral:
    """The most pressing action, with every reason. By default it says what each of them says."""
    pressing = sorted(referrals, key=lambda each: ACTIONS.index(each.action))
    required = [each for each in pressing if each.required] or pressing[:1]
    return referral(
        pressing[0].action,
        said or [part for parts in dict.fromkeys(r.parts for r in required) for part in parts],
        [reason for reason in get_args(Reason) if any(reason in r.reasons for r in referrals)],
        max((each.priority for each in referrals), key=PRIORITIES.index),
        list(dict.fromkeys(name for each in referrals for name in each.findings)),
    ).urged_by(name for each in referrals for name in each.urgent_news)
