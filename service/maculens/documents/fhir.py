"""A result as a FHIR R4 bundle: a DiagnosticReport and its Observations."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from maculens.analysis.results import Analysis, Finding
from maculens.bundle.vocabulary import Vocabulary
from maculens.documents.codes import (
    PRESENCE,
    PRIVATE,
    RETINA,
    SIDES,
    Concept,
    algorithm_version,
    conclusion,
    derived_id,
    finding_concept,
    private,
)

if TYPE_CHECKING:
    from pydicom import Dataset

Resource = dict[str, Any]
_SYSTEMS = {
    "SCT": "http://snomed.info/sct",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    "V2": "http://terminology.hl7.org/CodeSystem/v2-0203",
    PRIVATE: "urn:maculens:code",
}


def fhir_bundle(
    analysis: Analysis, header: "Dataset | None", vocabulary: Vocabulary | None
) -> Resource:
    def url(name: str) -> str:
        return derived_id(
            analysis.source.sha256, algorithm_version(analysis), analysis.laterality, name
        ).urn

    common = {"status": "preliminary", **_patient(header)}
    site = [RETINA, *([SIDES[analysis.laterality]] if analysis.laterality else [])]
    observed = common | {
        "resourceType": "Observation",
        "device": {"reference": url("device")},
        "bodySite": _coded(RETINA) | {"text": " ".join(c.meaning for c in reversed(site))},
    }
    side = [
        {"code": _coded(private("laterality")), "valueCodeableConcept": _coded(c)} for c in site[1:]
    ]
    observations = {url("referral"): observed | _referral(analysis, side)}
    for name, finding in analysis.findings.items():
        concept = finding_concept(name, finding.display, vocabulary)
        observations[url(f"finding {name}")] = observed | _finding(concept, finding, side)
    report = common | {
        "resourceType": "DiagnosticReport",
        "code": _coded(private("analysis", "Automated retinal image analysis")),
        "issued": datetime.now(UTC).isoformat(timespec="seconds"),
        "result": [{"reference": reference} for reference in observations],
        "conclusion": " ".join(conclusion(analysis)),
    }
    if diagnosis := analysis.diagnosis:
        report["conclusionCode"] = [
            _coded(finding_concept(diagnosis.label, diagnosis.display, vocabulary))
        ]
    device = {
        "resourceType": "Device",
        "deviceName": [{"name": "Maculens", "type": "model-name"}],
        "version": [{"value": algorithm_version(analysis)}],
    }
    resources = {url("report"): report, **observations, url("device"): device}
    entries = [{"fullUrl": key, "resource": resource} for key, resource in resources.items()]
    return {"resourceType": "Bundle", "type": "collection", "entry": entries}


def _patient(header: "Dataset | None") -> Resource:
    """References by identifier, and only to what the source names."""
    fields: Resource = {}
    patient, issuer, accession = (
        str(header.get(keyword) or "").strip() if header else ""
        for keyword in ("PatientID", "IssuerOfPatientID", "AccessionNumber")
    )
    if patient:
        assigner = {"assigner": {"display": issuer}} if issuer else {}
        fields["subject"] = {"type": "Patient", "identifier": {"value": patient, **assigner}}
    if accession:
        identifier = {"type": _coded(Concept("ACSN", "V2", "Accession ID")), "value": accession}
        fields["basedOn"] = [{"type": "ServiceRequest", "identifier": identifier}]
    return fields


def _referral(analysis: Analysis, side: list[Resource]) -> Resource:
    referral = analysis.referral
    values = [("priority", referral.priority), *(("reason", r) for r in referral.reasons)]
    return {
        "code": _coded(private("referral", "Referral required")),
        "valueBoolean": referral.required,
        "component": [
            *(
                {"code": _coded(private(k)), "valueCodeableConcept": _coded(private(v))}
                for k, v in values
            ),
            *side,
        ],
    }


def _finding(concept: Concept, finding: Finding, side: list[Resource]) -> Resource:
    low, high = finding.interval
    values: dict[str, Resource] = {
        "probability": {"valueQuantity": {"value": finding.probability}},
        "interval": {"valueRange": {"low": {"value": low}, "high": {"value": high}}},
        "uncertain": {"valueBoolean": finding.uncertain},
        "refer": {"valueBoolean": finding.refer},
    }
    return {
        "code": _coded(concept),
        "valueCodeableConcept": _coded(PRESENCE[finding.present]),
        "component": [*({"code": _coded(private(k)), **v} for k, v in values.items()), *side],
    }


def _coded(concept: Concept) -> Resource:
    system = _SYSTEMS.get(concept.scheme, f"urn:maculens:scheme:{concept.scheme}")
    return {"coding": [{"system": system, "code": concept.value}], "text": concept.meaning}
