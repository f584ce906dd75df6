"""A study that is pulled from the PACS, and instances that it pushes, with their results stored."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from maculens.analysis.clearing import SIDES
from maculens.analyzer import NO_MODEL
from maculens.documents.dicom_file import DicomFile
from maculens.documents.secondary_capture import secondary_capture
from maculens.documents.structured_report import image_report
from maculens.documents.study_files import study_files
from maculens.documents.visit import Image, Visit
from maculens.errors import MalformedUpload, NoDicomReport, NotAnImage, RequestError, UploadTooLarge
from maculens.imaging.decoding import format_of
from maculens.imaging.header import Header, Laterality
from maculens.pacs.client import Pacs
from maculens.visits import File, Visits

MAX_INSTANCES = 2048


def pull(
    pacs: Pacs,
    visits: Visits,
    study: str,
    listed: Sequence[Header],
    expected: Collection[Laterality] = SIDES,
    *,
    may_be_lost: bool = False,
) -> Visit:
    """A fault of the PACS fails it as a whole."""
    if sum(not (header.own or header.exclusion) for header in listed) > MAX_INSTANCES:
        raise UploadTooLarge(f"The study has more than {MAX_INSTANCES} images.")
    fetch = partial(pacs.fetch, study, may_be_lost=may_be_lost)
    files = [File(partial(fetch, header), replace(header, study_uid=study)) for header in listed]
    return visits.read(files, expected)


def lacks_a_model(visit: Visit) -> bool:
    return any(image.result and image.result.cause == NO_MODEL for image in visit.images)


def report(
    pacs: Pacs,
    visit: Visit,
    listed: Sequence[Header],
    forward: Callable[[list[DicomFile]], None] | None = None,
) -> None:
    """Store the study's report. Its structured report marks it as done, and so goes last of all."""
    *others, last = files = study_files(visit, listed, final=not lacks_a_model(visit))
    if forward:
        forward(files)
    pacs.store(others)
    pacs.store([last])
    visit.study.stored = [file.uid for file in files]


def take(pacs: Pacs, visits: Visits, uploads: Sequence[bytes], study: str | None) -> list[Image]:
    """Analyse pushed instances, and store a report for each image, whether it was read or not."""
    images = visits.images([_pushed(visits.file(data), data, study) for data in uploads])
    for place, image in enumerate(images):
        if image.instance.counts and image.instance.outcome != "failed":
            parts = [each.header for each in images if each.instance.part_of == place]
            results = [image_report(image, parts)]
            if image.result and image.result.diagnosis:
                results.append(secondary_capture(image))
            pacs.store(results)
            image.instance.stored = [result.uid for result in results]
    return images


def _pushed(file: File, data: bytes, study: str | None) -> File:
    header = file.header
    fault: RequestError | None = None
    if format_of(data) != "DICOM":
        fault = NotAnImage("The instance is not a DICOM file.")
    elif study and header.study_uid not in ("", study):
        fault = MalformedUpload("The instance belongs to another study.")
    elif header != Header() and not header.reportable:
        fault = NoDicomReport("The instance lacks its class, or its study, series or own UID.")
    if not fault:
        return file

    def refuse(error: RequestError = fault) -> bytes:
        raise error

    return File(refuse, replace(header, own=False, exclusion=None))
