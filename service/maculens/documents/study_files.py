"""What a study's report consists of in a PACS, and which of its reports there is current."""

from collections.abc import Sequence

from pydicom.uid import EncapsulatedPDFStorage

from maculens.documents.codes import Concept, derived_uid
from maculens.documents.dicom_file import DicomFile, Series, coded, dicom_file
from maculens.documents.pdf import patient_report
from maculens.documents.secondary_capture import secondary_capture
from maculens.documents.series import is_study_report, study_series
from maculens.documents.structured_report import study_report
from maculens.documents.visit import Visit
from maculens.imaging.header import Header


def coverage(listed: Sequence[Header]) -> str:
    """Names the set of a study's objects that can change its report, and whose they are."""
    counted = (h for h in listed if not h.is_irrelevant)
    whose = ("PatientID", "PatientName", "PatientBirthDate")
    return derived_uid(
        sorted(ascii((h.instance_uid, h.sides, *map(h.identity.get, whose))) for h in counted)
    )


def current_reports(listed: Sequence[Header]) -> list[Header]:
    """The study's structured reports that no other one names as replaced."""
    reports = [h for h in listed if h.own and is_study_report(h.series_number)]
    replaced = {uid for report in reports for uid in report.replaces}
    return sorted(
        (h for h in reports if h.instance_uid not in replaced), key=lambda h: h.instance_uid
    )


def is_reported(listed: Sequence[Header]) -> bool:
    covering = study_series("structured", coverage(listed)).uid
    return [report.series_uid for report in current_reports(listed)] == [covering]


def study_files(visit: Visit, listed: Sequence[Header], *, final: bool) -> list[DicomFile]:
    """The pictures, the PDF and, last, the structured report, which marks the study as done."""
    covered, current = coverage(listed) + ("" if final else " provisional"), current_reports(listed)
    earlier = sorted(
        (h for h in listed if h.own and is_study_report(h.series_number)),
        key=lambda h: h.instance_uid,
    )

    def revision(replaced: Sequence[Header]) -> tuple[int, Sequence[Header], DicomFile]:
        numbers = (study_series("structured", "").number, *(h.series_number + 2 for h in replaced))
        count = int(max(numbers) - numbers[0]) // 2
        return (
            count,
            replaced,
            study_report(visit, study_series("structured", covered, count), replaced),
        )

    count, replaced, report = revision(current)
    if len(current) == 1:  # if it says just this, it is written again as it was
        again = revision([each for each in earlier if each.instance_uid in current[0].replaces])
        if again[2].uid == current[0].instance_uid:
            count, replaced, report = again
    pictures = [
        secondary_capture(image)
        for image in visit.images
        if image.header.reportable and image.concerning()
    ]
    pdf = _encapsulated(visit, study_series("PDF", covered, count), replaces=bool(replaced))
    return [*pictures, pdf, report]


def _encapsulated(visit: Visit, series: Series, *, replaces: bool) -> DicomFile:
    document = patient_report(visit, replaces=replaces)
    content = {
        "Modality": "DOC",
        "ConversionType": "WSD",
        "AcquisitionDateTime": "",
        "BurnedInAnnotation": "YES",
        "DocumentTitle": f"Retinal screening report: {visit.study.referral.title}",
        "ConceptNameCodeSequence": coded(Concept("18748-4", "LN", "Diagnostic Imaging Report")),
        "MIMETypeOfEncapsulatedDocument": "application/pdf",
        "EncapsulatedDocument": document,
        "EncapsulatedDocumentLength": len(document),
    }
    return dicom_file(EncapsulatedPDFStorage, series, visit.header, content)
