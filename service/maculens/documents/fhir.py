"""Results as FHIR R4 bundles: a DiagnosticReport and its Observations, for an image or a study."""

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from maculens import __version__
from maculens.analysis import wording
from maculens.analysis.results import NOTICE, Finding, Referral
from maculens.documents import codes
from maculens.documents.codes import PRIVATE, RETINA, SIDES, Concept, derived_id, private
from maculens.documents.visit import Image, Visit
from maculens.imaging.header import Header, Laterality

Resource = dict[str, Any]
_SYSTEMS = {
    "SCT": "http://snomed.info/sct",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    "V2": "http://terminology.hl7.org/CodeSystem/v2-0203",
    PRIVATE: "urn:maculens:code",
}
_UNIVERSAL = {"ISO": "urn:oid:", "UUID": "urn:uuid:", "URI": ""}  # HL7 table 0301


def image_bundle(image: Image) -> Resource:
    analysis = image.result
    assert analysis
    observations = {
        "referral": _referral(analysis.referral, analysis.laterality),
        **_findings(image),
    }
    report: Resource = {"conclusion": " ".join(wording.conclusion(analysis))}
    if analysis.diagnosis:
        report["conclusionCode"] = [_coded(codes.diagnosis_concept(analysis, image.vocabulary))]
    version = codes.algorithm_version(analysis)
    return _bundle(image.header, report, observations, version, analysis.source.sha256)


def study_bundle(visit: Visit) -> Resource:
    study = visit.study
    observations = {"referral": _referral(study.referral, None)}
    for side, eye in study.eyes.items():
        if eye.referral:
            observations[f"referral {side}"] = _referral(eye.referral, side, "eye_referral")
    for number, image in enumerate(visit.images):
        observations |= {f"{number} {name}": each for name, each in _findings(image).items()}
    lines = [
        f"{study.referral.title}.",
        study.referral.sentence,
        *study.unread,
        *study.not_assessed,
    ]
    report = {
        "conclusion": " ".join([*lines, NOTICE]),
        "conclusionCode": [_coded(private(study.referral.action, study.referral.title))],
    }
    hashes = [image.result.source.sha256 for image in visit.images if image.result]
    return _bundle(
        visit.header, report, observations, "; ".join([__version__, *visit.models]), hashes
    )


def _bundle(
    header: Header,
    report: Resource,
    observations: dict[str, Resource],
    version: str,
    sources: object,
) -> Resource:
    """Ids are hashes of the content, so a repeated request makes no second record."""
    content = derived_id(sources, version, header.identity, report, observations)

    def url(name: str) -> str:
        return derived_id(content, name).urn

    def identified(name: str, resource: Resource) -> Resource:
        return {"identifier": [{"system": "urn:ietf:rfc:3986", "value": url(name)}], **resource}

    common = {"status": "preliminary", **_context(header)}
    report = (
        common
        | report
        | {
            "resourceType": "DiagnosticReport",
            "code": _coded(private("analysis", "Automated retinal image analysis")),
            "issued": datetime.now(UTC).isoformat(timespec="seconds"),
            "result": [{"reference": url(name)} for name in observations],
        }
    )
    if header.study_uid:
        report["imagingStudy"] = [
            {"type": "ImagingStudy", "identifier": _dicom_uid(header.study_uid)}
        ]
    observed = common | {"resourceType": "Observation", "device": {"reference": url("device")}}
    device = {
        "resourceType": "Device",
        "deviceName": [{"name": "Maculens", "type": "model-name"}],
        "version": [{"value": version}],
    }
    resources = {
        "report": report,
        **{n: observed | o for n, o in observations.items()},
        "device": device,
    }
    entries = [
        {"fullUrl": url(n), "resource": identified(n, each)} for n, each in resources.items()
    ]
    return {"resourceType": "Bundle", "type": "collection", "entry": entries}


def _dicom_uid(uid: str) -> Resource:
    return {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}


def _context(header: Header) -> Resource:
    """References by identifier, and only to what the source names."""
    fields: Resource = {}
    identity = header.identity
    if patient := identity.get("PatientID"):
        issuer = identity.get("IssuerOfPatientID")
        identifier = _identifier(patient, header, "IssuerOfPatientIDQualifiersSequence", issuer)
        fields["subject"] = {"type": "Patient", "identifier": identifier}
    if name := header.patient_name:
        fields["subject"] = fields.get("subject", {"type": "Patient"}) | {"display": name}
    if accession := identity.get("AccessionNumber"):
        identifier = _identifier(accession, header, "IssuerOfAccessionNumberSequence")
        identifier["type"] = _coded(Concept("ACSN", "V2", "Accession ID"))
        fields["basedOn"] = [{"type": "ServiceRequest", "identifier": identifier}]
    if day := header.date("StudyDate"):
        # FHIR allows a time only with its zone.
        moment = f"{identity.get('StudyTime', '')[:6]}{identity.get('TimezoneOffsetFromUTC', '')}"
        zoned = re.fullmatch(
            r"([01]\d|2[0-3])([0-5]\d)([0-5]\d)([+-](?:0\d|1[0-3]))([0-5]\d)", moment
        )
        fields["effectiveDateTime"] = day + (zoned.expand(r"T\1:\2:\3\4:\5") if zoned else "")
    return fields


def _identifier(value: str, header: Header, sequence: str, issuer: str | None = None) -> Resource:
    qualifiers = header.issuers.get(sequence, {})
    issuer = issuer or qualifiers.get("LocalNamespaceEntityID")
    identifier: Resource = {"value": value}
    if issuer:
        identifier |= {
            "system": f"urn:maculens:issuer:{quote(issuer, '')}",
            "assigner": {"display": issuer},
        }
    prefix, universal = (
        _UNIVERSAL.get(qualifiers.get("UniversalEntityIDType", "")),
        qualifiers.get("UniversalEntityID"),
    )
    if prefix is not None and universal:
        identifier["system"] = prefix + quote(universal, ":/#?=&%")
    return identifier


def _site(side: Laterality | None, components: list[Resource]) -> Resource:
    site = [*([SIDES[side]] if side else []), RETINA]
    eye = [_component("laterality", valueCodeableConcept=_coded(each)) for each in site[:-1]]
    text = " ".join(concept.meaning for concept in site)
    return {"bodySite": _coded(RETINA) | {"text": text}, "component": components + eye}


def _referral(referral: Referral, side: Laterality | None, code: str = "referral") -> Resource:
    values = [
        ("action", private(referral.action, referral.title)),
        ("priority", private(referral.priority)),
        *(("reason", private(reason)) for reason in referral.reasons),
    ]
    return {
        "code": _coded(private(code, "Referral required")),
        "valueBoolean": referral.required,
        "note": [{"text": referral.sentence}],
        **_site(side, [_component(k, valueCodeableConcept=_coded(v)) for k, v in values]),
    }


def _findings(image: Image) -> dict[str, Resource]:
    if not (analysis := image.result):
        return {}
    observations = {
        f"finding {name}": _finding(
            codes.finding_concept(name, f.display, image.vocabulary), f, analysis.laterality
        )
        for name, f in analysis.findings.items()
    }
    for name, grade in analysis.grades.items():
        observations[f"grade {name}"] = {
            "code": _coded(private(name, grade.display)),
            "valueCodeableConcept": _coded(private(f"{name}_{grade.value}", grade.name)),
            **_site(analysis.laterality, [_component("uncertain", valueBoolean=grade.uncertain)]),
        }
    uid = image.header.instance_uid
    source = {"derivedFrom": [{"type": "Media", "identifier": _dicom_uid(uid)}]} if uid else {}
    return {name: each | source for name, each in observations.items()}


def _finding(concept: Concept, finding: Finding, side: Laterality | None) -> Resource:
    low, high = finding.interval
    components = [
        _component("probability", valueQuantity={"value": finding.probability}),
        _component("interval", valueRange={"low": {"value": low}, "high": {"value": high}}),
        _component("uncertain", valueBoolean=finding.uncertain),
        _component("refer", valueBoolean=finding.refer),
    ]
    value = _coded(codes.presence(finding))
    return {"code": _coded(concept), "valueCodeableConcept": value, **_site(side, components)}


def _component(name: str, **value: object) -> Resource:
    return {"code": _coded(private(name)), **value}


def _coded(concept: Concept) -> Resource:
    system = _SYSTEMS.get(concept.scheme, f"urn:maculens:scheme:{concept.scheme}")
    return {"coding": [{"system": system, "code": concept.value}], "text": concept.meaning}
