"""What a file says of itself: whose picture it is, of which eye, and whether it is ours to read."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

Modality = Literal["fundus", "oct"]
Laterality = Literal["L", "R"]


@dataclass(frozen=True)
class Exclusion:
    """Why the tags rule out a diagnosis."""

    kind: Literal["irrelevant", "not_assessed", "unknown"]
    """No picture of a retina; one of a kind that no model reads; or nobody can tell."""
    reason: str


@dataclass(frozen=True)
class Header:
    identity: Mapping[str, str] = field(default_factory=dict)
    """The patient's and the study's attributes, by DICOM keyword. None is empty."""
    issuers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The sequences that qualify the patient's id and the accession number."""
    study_uid: str = ""
    series_uid: str = ""
    instance_uid: str = ""
    sop_class: str = ""
    own: bool = False
    """It is a result of Maculens."""
    modality: Modality | None = None
    exclusion: Exclusion | None = None
    sides: tuple[Laterality | None, ...] = (None,)
    """The eye, or each frame's eye where they differ."""
    off_macula: bool = False
    """The camera was aimed at the disc or the periphery."""
    frames: int = 1
    number: float = 0
    series_number: float = 0
    replaces: tuple[str, ...] = ()
    """For a report: the UIDs of those that it supersedes."""
    positions: tuple[float, ...] = ()
    """Each frame's place in its volume, if that is given."""

    @property
    def laterality(self) -> Laterality | None:
        return self.sides[0] if len(self.sides) == 1 else None

    @property
    def patient_name(self) -> str | None:
        """Family name first, in each script that it is given in."""
        names = []
        for script in self.identity.get("PatientName", "").split("="):
            family, *others = script.split("^")
            names.append(", ".join(filter(None, (family, " ".join(filter(None, others))))))
        return " / ".join(filter(None, names)) or None

    def date(self, keyword: str) -> str | None:
        """As YYYY-MM-DD, if it is a date."""
        with suppress(ValueError):
            return date.fromisoformat(self.identity.get(keyword, "").replace(".", "")).isoformat()
        return None

    @property
    def is_irrelevant(self) -> bool:
        return self.own or bool(self.exclusion and self.exclusion.kind == "irrelevant")

    @property
    def reportable(self) -> bool:
        return all((self.study_uid, self.series_uid, self.instance_uid, self.sop_class))
