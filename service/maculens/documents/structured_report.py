"""Results as TID 1500 measurement reports, in Comprehensive 3D SR: for an image, and a study."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pydicom.uid import Comprehensive3DSRStorage

from maculens import __version__
from maculens.analysis import wording
from maculens.analysis.clearing import SIDES as EYE_ORDER
from maculens.analysis.results import NOTICE, Referral
from maculens.bundle.vocabulary import NORMAL
from maculens.documents import codes
from maculens.documents.codes import RETINA, SIDES, YES_NO, Concept, derived_uid, private
from maculens.documents.dicom_file import (
    Attributes,
    DicomFile,
    Series,
    coded,
    dicom_file,
    reference,
)
from maculens.documents.series import image_series
from maculens.documents.visit import Image, Visit
from maculens.errors import NoDicomReport
from maculens.imaging.dicom.tags import MANUFACTURER
from maculens.imaging.header import Header, Laterality

_FINDING = Concept("121071", "DCM", "Finding")
_CERTAINTY = Concept("111012", "DCM", "Certainty of Finding")
_COMMENT = Concept("121106", "DCM", "Comment")


def image_report(image: Image, parts: Sequence[Header] = ()) -> DicomFile:
    """`parts` are the other instances of its volume."""
    if not image.header.reportable:
        raise NoDicomReport(
            "A DICOM report needs a DICOM source with study, series and instance UIDs. "
            "Ask for JSON or FHIR."
        )
    series = image_series("report", image)
    content = _document(_image_groups(image, ""), [image.header, *parts])
    return dicom_file(Comprehensive3DSRStorage, series, image.header, content)


def study_report(visit: Visit, series: Series, replaced: Sequence[Header] = ()) -> DicomFile:
    study, version = visit.study, "; ".join([__version__, *visit.models])
    lines = [f"{study.referral.title}.", study.referral.sentence]
    if replaced:
        lines.append(wording.REPLACES)
    lines += [*study.unread, *study.not_assessed, NOTICE]
    groups = [_group(visit.header, "summary", version, None, _referral(study.referral, lines))]
    for side in EYE_ORDER:
        if answer := study.eyes[side].referral:
            items = _referral(answer, [f"{answer.title}.", answer.sentence])
            groups.append(_group(visit.header, wording.EYES[side].lower(), version, side, items))
    for number, image in enumerate(visit.images, 1):
        if image.instance.outcome != "skipped" and image.instance.part_of is None:
            groups += _image_groups(image, f"image {number} ")
    sources = [i.header for i in visit.images if i.instance.outcome != "skipped"]
    content = _document(groups, sources)
    if replaced:
        content["PredecessorDocumentsSequence"] = _by_study(replaced)
    return dicom_file(Comprehensive3DSRStorage, series, visit.header, content)


def _document(groups: list[Attributes], sources: Iterable[Header]) -> dict[str, object]:
    context = "HAS OBS CONTEXT"
    content = [
        _code(
            Concept("121049", "DCM", "Language of Content Item and Descendants"),
            Concept("en", "RFC5646", "English"),
            "HAS CONCEPT MOD",
        ),
        _code(
            Concept("121005", "DCM", "Observer Type"), Concept("121007", "DCM", "Device"), context
        ),
        _item(
            "UIDREF",
            Concept("121012", "DCM", "Device Observer UID"),
            context,
            UID=derived_uid("device"),
        ),
        _text(Concept("121013", "DCM", "Device Observer Name"), MANUFACTURER, context),
        _code(
            Concept("121058", "DCM", "Procedure reported"),
            Concept("363679005", "SCT", "Imaging procedure"),
            "HAS CONCEPT MOD",
        ),
        _container(Concept("126010", "DCM", "Imaging Measurements"), groups),
    ]
    root = _container(Concept("126000", "DCM", "Imaging Measurement Report"), content, "1500")
    del root["RelationshipType"]
    evidence = _by_study(header for header in sources if header.reportable)
    return root | {
        "Modality": "SR",
        "CompletionFlag": "COMPLETE",
        "VerificationFlag": "UNVERIFIED",
        "PreliminaryFlag": "PRELIMINARY",
        "ReferencedPerformedProcedureStepSequence": [],
        "PerformedProcedureCodeSequence": [],
        **({"CurrentRequestedProcedureEvidenceSequence": evidence} if evidence else {}),
    }


def _by_study(headers: Iterable[Header]) -> list[Attributes]:
    studies: dict[str, dict[str, dict[str, Attributes]]] = defaultdict(lambda: defaultdict(dict))
    for each in headers:
        item = reference(each.sop_class, each.instance_uid)
        studies[each.study_uid][each.series_uid][each.instance_uid] = item
    return [
        {
            "StudyInstanceUID": study,
            "ReferencedSeriesSequence": [
                {"SeriesInstanceUID": uid, "ReferencedSOPSequence": [*items.values()]}
                for uid, items in series.items()
            ],
        }
        for study, series in studies.items()
    ]


def _image_groups(image: Image, prefix: str) -> list[Attributes]:
    header, analysis, side = image.header, image.result, image.instance.laterality
    version = codes.algorithm_version(analysis) if analysis else __version__

    def group(name: str, items: list[Attributes], frames: Sequence[int] | None) -> Attributes:
        if header.reportable:
            source = reference(header.sop_class, header.instance_uid)
            if frames and image.whole:
                source["ReferencedFrameNumber"] = "\\".join(map(str, frames))
            name_of_source = Concept("260753009", "SCT", "Source")
            items = [*items, _item("IMAGE", name_of_source, ReferencedSOPSequence=[source])]
        return _group(header, prefix + name, version, side, items)

    answer = image.instance.referral
    lines = (
        wording.conclusion(analysis) if analysis else [f"{answer.title}.", answer.sentence, NOTICE]
    )
    summary: list[Attributes] = [
        _code(private("diagnosis"), codes.diagnosis_concept(analysis, image.vocabulary))
    ]
    if not analysis:
        return [group("summary", summary + _referral(answer, lines), None)]
    summary += [_text(private(n, g.display), g.name) for n, g in analysis.grades.items()]
    summary.append(_text(private("sha256", "Source SHA-256"), analysis.source.sha256))
    groups = [group("summary", summary + _referral(answer, lines), analysis.deciding_frames)]
    for name, finding in analysis.findings.items():
        concept = codes.finding_concept(name, finding.display, image.vocabulary)
        presence = codes.presence(finding)
        items: list[Attributes] = [
            # A query for a finding must not match an eye in which it is absent, or only possible.
            *([_code(_FINDING, concept)] if presence == codes.PRESENT and name != NORMAL else []),
            _percent(private("probability"), finding.probability),
            _percent(_CERTAINTY, finding.confidence),
            _code(concept, presence),
            _code(private("presence"), presence),
            _code(private("uncertain"), YES_NO[finding.uncertain]),
            _code(private("refer"), YES_NO[finding.refer]),
        ]
        frame = finding.map.frame if finding.map else None
        groups.append(group(name, items, [frame] if frame else None))
    return groups


def _referral(answer: Referral, lines: list[str]) -> list[Attributes]:
    return [
        _code(private("action"), private(answer.action, answer.title)),
        _code(private("referral", "Referral required"), YES_NO[answer.required]),
        _code(private("priority", "Referral priority"), private(answer.priority)),
        *(_code(private("reason", "Referral reason"), private(each)) for each in answer.reasons),
        _text(_COMMENT, " ".join(lines)),
    ]


def _group(
    header: Header, name: str, version: str, side: Laterality | None, items: list[Attributes]
) -> Attributes:
    context, modifier = "HAS OBS CONTEXT", "HAS CONCEPT MOD"
    site = _code(Concept("363698007", "SCT", "Finding Site"), RETINA, modifier)
    if side:
        eye = _code(Concept("272741003", "SCT", "Laterality"), SIDES[side], modifier)
        site["ContentSequence"] = [eye]
    tracking = derived_uid(header.study_uid, header.instance_uid, name)
    content = [
        _text(Concept("112039", "DCM", "Tracking Identifier"), name, context),
        _item(
            "UIDREF", Concept("112040", "DCM", "Tracking Unique Identifier"), context, UID=tracking
        ),
        _text(Concept("111001", "DCM", "Algorithm Name"), MANUFACTURER, modifier),
        _text(Concept("111003", "DCM", "Algorithm Version"), version, modifier),
        site,
        *items,
    ]
    return _container(Concept("125007", "DCM", "Measurement Group"), content, "1501")


def _item(
    kind: str, name: Concept, relationship: str = "CONTAINS", **value: object
) -> dict[str, object]:
    return {
        "RelationshipType": relationship,
        "ValueType": kind,
        "ConceptNameCodeSequence": coded(name),
        **value,
    }


def _code(name: Concept, value: Concept, relationship: str = "CONTAINS") -> dict[str, object]:
    return _item("CODE", name, relationship, ConceptCodeSequence=coded(value))


def _text(name: Concept, value: str, relationship: str = "CONTAINS") -> Attributes:
    return _item("TEXT", name, relationship, TextValue=value)


def _percent(name: Concept, share: float) -> Attributes:
    units = coded(Concept("%", "UCUM", "percent"))
    value = {"MeasurementUnitsCodeSequence": units, "NumericValue": f"{100 * share:.2f}"}
    return _item("NUM", name, MeasuredValueSequence=[value])


def _container(
    name: Concept, content: Sequence[Attributes], template: str = ""
) -> dict[str, object]:
    item = _item("CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=content)
    if template:
        item["ContentTemplateSequence"] = [
            {"MappingResource": "DCMR", "TemplateIdentifier": template}
        ]
    return item
