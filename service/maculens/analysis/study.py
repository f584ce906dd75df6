"""From a study's instances to an answer for each eye and for the patient."""

from typing import Literal

from pydantic import BaseModel, Field

from maculens.analysis.decisions import PRIORITIES, merge_referrals, refer_unread
from maculens.analysis.results import NOTICE, Analysis, Diagnosis, Laterality, Problem, Referral
from maculens.bundle.vocabulary import NORMAL


class Instance(BaseModel):
    sop_instance_uid: str | None = None
    sop_class_uid: str | None = None
    outcome: Literal["analysed", "skipped", "failed"]
    result: Analysis | None = None
    problem: Problem | None = None
    stored: list[str] = Field(default=[], description="The UIDs of its results in the PACS.")


class Eye(BaseModel):
    status: Literal["ok", "ungradable", "not_imaged"]
    diagnosis: Diagnosis | None = Field(default=None, description="That of its most urgent image.")
    referral: Referral | None = None
    instances: list[str | None] = []


class Study(BaseModel):
    study_instance_uid: str
    referral: Referral = Field(description="For the patient.")
    eyes: dict[Laterality, Eye]
    unknown_laterality: list[str | None] = Field(description="They count for the patient only.")
    instances: list[Instance]
    notice: str = NOTICE


def summarise_study(uid: str, instances: list[Instance]) -> Study:
    analyses = [i.result for i in instances if i.result and i.outcome == "analysed"]
    left, right, unknown = ([a for a in analyses if a.laterality == s] for s in ("L", "R", None))
    eyes: dict[Laterality, Eye] = {"L": _eye(left), "R": _eye(right)}
    referrals = [eye.referral for eye in eyes.values() if eye.referral]
    referrals += [analysis.referral for analysis in unknown]
    if any(instance.outcome == "failed" for instance in instances):
        referrals.append(refer_unread("ungradable"))
    return Study(
        study_instance_uid=uid,
        referral=merge_referrals(referrals or [refer_unread("unsupported")]),
        eyes=eyes,
        unknown_laterality=[analysis.source.sop_instance_uid for analysis in unknown],
        instances=instances,
    )


def _eye(analyses: list[Analysis]) -> Eye:
    if not analyses:
        return Eye(status="not_imaged")
    gradable = [analysis for analysis in analyses if analysis.diagnosis]
    # A photograph is no retake of a scan, nor one B-scan of a volume.
    retaken = {analysis.scope for analysis in gradable}
    counted = [a for a in analyses if a.diagnosis or a.scope not in retaken]
    deciding = max(gradable, key=_gravity, default=None)
    return Eye(
        status="ok" if deciding else "ungradable",
        diagnosis=deciding.diagnosis if deciding else None,
        referral=merge_referrals([analysis.referral for analysis in counted]),
        instances=[analysis.source.sop_instance_uid for analysis in analyses],
    )


def _gravity(analysis: Analysis) -> tuple[bool, int, float]:
    assert analysis.diagnosis
    diseased, probability = analysis.diagnosis.label != NORMAL, analysis.diagnosis.probability
    priority = PRIORITIES.index(analysis.referral.priority)
    return diseased, priority, probability if diseased else -probability
