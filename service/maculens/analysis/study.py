"""A patient's visit: its instances, its eyes and its one verdict."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from maculens.analysis import wording
from maculens.analysis.referral import referral
from maculens.analysis.results import NOTICE, Analysis, Diagnosis, Problem, Referral, Scope
from maculens.imaging.header import Header, Laterality


class Instance(BaseModel):
    sop_instance_uid: str | None = None
    sop_class_uid: str | None = None
    file: str | None = Field(default=None, description="Its name, where it was uploaded.")
    laterality: Laterality | None = None
    outcome: Literal["analysed", "unread", "skipped", "failed"] = Field(
        description="`skipped` only where tags prove that it is not for these models. "
        "`failed` could not be fetched or decoded."
    )
    kind: Scope | None = Field(default=None, description="What it is, as far as that is known.")
    shows_macula: bool = True
    note: str | None = Field(default=None, description="Why it has no findings, in words.")
    part_of: int | None = Field(
        default=None, description="For a part of a volume: the instance, from 0, with its result."
    )
    result: Analysis | None = None
    problem: Problem | None = None
    stored: list[str] = Field(default=[], description="The UIDs of its results in the PACS.")

    @property
    def counts(self) -> bool:
        """Whether it has a say of its own in the verdict."""
        return self.outcome != "skipped" and self.part_of is None

    @property
    def name(self) -> str:
        """Its eye, and what it is."""
        known = not (self.result and self.result.status == "unsupported")
        what = wording.KINDS[self.kind if known else None] + (
            f" {self.file[-60:]}" if self.file else ""
        )
        return f"{wording.EYES[self.laterality]}, {what}"

    @property
    def referral(self) -> Referral:
        if self.result:
            return self.result.referral
        return referral("retake", self.note or "", ["ungradable"])


class Eye(BaseModel):
    status: Literal["ok", "ungradable", "not_imaged"]
    diagnosis: Diagnosis | None = Field(default=None, description="That of its most urgent image.")
    referral: Referral | None = Field(default=None, description="Null if it was not expected.")
    instances: list[str | None] = Field(default=[], description="Their UIDs.")
    images: list[int] = Field(
        default=[], description="Their places in `instances`, from 0, the deciding one first."
    )


class Patient(BaseModel):
    id: str | None = None
    name: str | None = None
    birth_date: str | None = Field(default=None, description="YYYY-MM-DD.")


class StudyIdentity(BaseModel):
    study_instance_uid: str | None = None
    patient: Patient = Patient()
    date: str | None = Field(default=None, description="YYYY-MM-DD.")
    accession_number: str | None = None


def identity_of(header: Header) -> dict[str, Any]:
    return {
        "study_instance_uid": header.study_uid or None,
        "patient": Patient(
            id=header.identity.get("PatientID"),
            name=header.patient_name,
            birth_date=header.date("PatientBirthDate"),
        ),
        "date": header.date("StudyDate"),
        "accession_number": header.identity.get("AccessionNumber"),
    }


class Study(StudyIdentity):
    referral: Referral = Field(description="For the patient.")
    eyes: dict[Laterality, Eye]
    unknown_laterality: list[str | None] = Field(description="They can refer, and clear no eye.")
    unread: list[str] = Field(default=[], description="A sentence for each image that went unread.")
    not_assessed: list[str] = Field(
        default=[], description="A sentence for each picture of a kind that no model reads."
    )
    instances: list[Instance]
    stored: list[str] = Field(default=[], description="The UIDs of its reports in the PACS.")
    notice: str = NOTICE
