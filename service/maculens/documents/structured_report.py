"""A result as a TID 1500 measurement report, in a Comprehensive 3D SR of the source's study."""

from highdicom import sr
from pydicom import Dataset

from maculens.analysis.results import Analysis, Finding
from maculens.bundle.vocabulary import Vocabulary
from maculens.documents.codes import (
    PRESENCE,
    RETINA,
    SIDES,
    YES_NO,
    Concept,
    algorithm_version,
    conclusion,
    finding_concept,
    private,
)
from maculens.documents.identity import (
    anonymous_reference,
    check_reportable,
    copy_patient,
    derived_uid,
    naming,
)
from maculens.errors import NoDicomReport
from maculens.imaging.dicom.tags import MANUFACTURER

_CERTAINTY = Concept("111012", "DCM", "Certainty of Finding")
_INSUFFICIENT = Concept("110531", "DCM", "Insufficient quality for interpretation")
_PERCENT = Concept("%", "UCUM", "percent")
_COMMENT = Concept("121106", "DCM", "Comment")


def structured_report(
    analysis: Analysis, header: Dataset | None, vocabulary: Vocabulary | None
) -> Dataset:
    header = check_reportable(header)
    if analysis.status == "unsupported":
        raise NoDicomReport(f"An unsupported picture gets no report. {analysis.detail}")
    names = naming("report", 9001, analysis, header)
    groups = [_summary(analysis, header, vocabulary)]
    for name, finding in analysis.findings.items():
        concept = finding_concept(name, finding.display, vocabulary)
        groups.append(_finding(name, concept, finding, analysis, header))
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid("device"), MANUFACTURER)
    observer = sr.ObserverContext(_code(Concept("121007", "DCM", "Device")), device)
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=observer),
        procedure_reported=_code(Concept("363679005", "SCT", "Imaging procedure")),
        imaging_measurements=groups,
        title=_code(Concept("126000", "DCM", "Imaging Measurement Report")),
    )
    report = sr.Comprehensive3DSR(
        [anonymous_reference(header)], content[0], is_complete=True, **names
    )
    return copy_patient(report, header)


def _summary(
    analysis: Analysis, header: Dataset, vocabulary: Vocabulary | None
) -> sr.MeasurementsAndQualitativeEvaluations:
    referral, diagnosis = analysis.referral, analysis.diagnosis
    outcome = _INSUFFICIENT
    if diagnosis:
        outcome = finding_concept(diagnosis.label, diagnosis.display, vocabulary)
    evaluations = [
        (private("diagnosis"), outcome),
        (private("referral", "Referral required"), YES_NO[referral.required]),
        (private("priority", "Referral priority"), private(referral.priority)),
        *((private("reason", "Referral reason"), private(reason)) for reason in referral.reasons),
    ]
    group = _group("summary", None, evaluations, [], analysis, header, analysis.deciding_frames)
    comment = sr.TextContentItem(_code(_COMMENT), " ".join(conclusion(analysis)), "CONTAINS")
    group[0].ContentSequence.append(comment)
    return group


def _finding(
    name: str, concept: Concept, finding: Finding, analysis: Analysis, header: Dataset
) -> sr.MeasurementsAndQualitativeEvaluations:
    evaluations = [
        (private("presence"), PRESENCE[finding.present]),
        (private("uncertain"), YES_NO[finding.uncertain]),
        (private("refer"), YES_NO[finding.refer]),
    ]
    measurements = [
        sr.Measurement(_code(measured), round(100 * value, 2), _code(_PERCENT))
        for measured, value in (
            (private("probability"), finding.probability),
            (_CERTAINTY, finding.confidence),
        )
    ]
    frames = [finding.map.frame] if finding.map and finding.map.frame else None
    return _group(name, concept, evaluations, measurements, analysis, header, frames)


def _group(
    name: str,
    concept: Concept | None,
    evaluations: list[tuple[Concept, Concept]],
    measurements: list[sr.Measurement],
    analysis: Analysis,
    header: Dataset,
    frames: list[int] | None,
) -> sr.MeasurementsAndQualitativeEvaluations:
    side = _code(SIDES[analysis.laterality]) if analysis.laterality else None
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(derived_uid(header.SOPInstanceUID, name, "tracking"), name),
        finding_type=_code(concept) if concept else None,
        algorithm_id=sr.AlgorithmIdentification(MANUFACTURER, algorithm_version(analysis)),
        finding_sites=[sr.FindingSite(_code(RETINA), laterality=side)],
        measurements=measurements,
        qualitative_evaluations=[sr.QualitativeEvaluation(*map(_code, e)) for e in evaluations],
        source_images=[
            sr.SourceImageForMeasurementGroup(header.SOPClassUID, header.SOPInstanceUID, frames)
        ],
    )


def _code(concept: Concept) -> sr.CodedConcept:
    return sr.CodedConcept(concept.value, concept.scheme, concept.meaning[:64])
