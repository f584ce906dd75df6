"""What happens to each instance that a PACS pushes, or that is pulled from it."""

from collections.abc import Callable
from typing import Any, Self

from pydicom import Dataset

from maculens.analysis.results import Analysis, Options, Problem
from maculens.analysis.study import Instance
from maculens.analyzer import Analyzer
from maculens.documents.identity import check_reportable
from maculens.documents.secondary_capture import secondary_capture
from maculens.documents.structured_report import structured_report
from maculens.errors import (
    MalformedUpload,
    NoPixels,
    NotAnImage,
    OwnResult,
    RequestError,
    UploadTooLarge,
)
from maculens.imaging.decoding import format_of, open_source
from maculens.imaging.dicom import read_header, tags
from maculens.imaging.raster import decoding
from maculens.imaging.source import Source
from maculens.pacs.client import Pacs

MAX_INSTANCES = 512


class Exchange:
    """One request's dealings with the PACS. A fault of the PACS fails the request as a whole."""

    def __init__(
        self, pacs: Pacs, analyzer: Analyzer, read: Callable[[Source, Options], Analysis]
    ) -> None:
        self._pacs, self._analyzer, self._read = pacs, analyzer, read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pacs.close()

    def pull(self, study: str, *, store: bool) -> list[Instance]:
        listed = self._pacs.list_study(study)
        wanted = [not tags.is_own_result(h) and not tags.why_unsupported(h) for h in listed]
        if sum(wanted) > MAX_INSTANCES:
            raise UploadTooLarge(f"The study has more than {MAX_INSTANCES} images.")
        return [
            self.take(self._pacs.fetch(study, header), study, store=store)
            if fetch
            else Instance(outcome="skipped", **_uids(header))
            for header, fetch in zip(listed, wanted, strict=True)
        ]

    def take(self, data: bytes, study: str | None, *, store: bool) -> Instance:
        limits = self._analyzer.limits
        uids = {}
        try:
            if format_of(data) != "DICOM":
                raise NotAnImage("The instance is not a DICOM file.")
            with decoding(limits):
                header, _ = read_header(data, limits)
                uids = _uids(header)
                if study and header.get("StudyInstanceUID") != study:
                    raise MalformedUpload("The instance belongs to another study.")
            source = open_source(data, limits)
            analysis = self._read(source, Options())
            if analysis.status == "unsupported":
                return Instance(outcome="skipped", result=analysis, **uids)
            if store:
                check_reportable(header)
        except RequestError as error:
            outcome = "skipped" if isinstance(error, NoPixels | OwnResult) else "failed"
            return Instance(outcome=outcome, problem=Problem.of(error), **uids)
        results: list[Dataset] = []
        if store:
            results.append(
                structured_report(analysis, header, self._analyzer.vocabulary_of(analysis))
            )
            if analysis.diagnosis:
                results.append(secondary_capture(analysis, source))
            self._pacs.store(results)
        stored = [result.SOPInstanceUID for result in results]
        return Instance(outcome="analysed", result=analysis, stored=stored, **uids)


def _uids(header: Dataset) -> dict[str, Any]:
    return {
        "sop_instance_uid": str(header.get("SOPInstanceUID", "")) or None,
        "sop_class_uid": str(header.get("SOPClassUID", "")) or None,
    }
