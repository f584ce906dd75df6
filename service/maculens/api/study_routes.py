"""A patient's images in, one verdict and one report out."""

import json
from collections.abc import Collection
from dataclasses import replace
from datetime import date
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field

from maculens.analysis.clearing import SIDES
from maculens.analysis.results import Options
from maculens.analysis.study import Study, StudyIdentity, identity_of
from maculens.api.admission import Job
from maculens.api.negotiation import DICOM, FHIR, JSON, PDF, answers_in_json, preferred
from maculens.api.problems import documented
from maculens.api.schemas import FILE, FILES, attachment, form_body, other_replies, query_of
from maculens.api.service import CurrentService, json_reply
from maculens.api.uploads import Form
from maculens.documents.codes import derived_uid
from maculens.documents.fhir import study_bundle
from maculens.documents.visit import Visit
from maculens.errors import InvalidOption, valid_options
from maculens.imaging.decoding import header_in
from maculens.imaging.header import Laterality
from maculens.visits import Visits

router = APIRouter(prefix="/v1", tags=["analysis"])
REPORTS = (PDF, FHIR, DICOM)
_FIELDS: dict[str, Laterality | None] = {"left": "L", "right": "R", "file": None}
_ONE_EYE = "For a patient of whom only this eye is expected."
Eyes = Annotated[Laterality | None, Query(description=_ONE_EYE)]


class StudyOptions(Options):
    eyes: Laterality | None = Field(default=None, description=_ONE_EYE)


class Identity(StudyIdentity):
    laterality: Laterality | None = None


class About(BaseModel):
    """Each goes into a DICOM element, which has room for 64 characters and no backslash."""

    patient_id: str = Field(default="", max_length=64, pattern=r"^[^\\\x00-\x1f]*$")
    patient_name: str = Field(default="", max_length=64, pattern=r"^[^\\\x00-\x1f]*$")
    date: str = Field(default="", pattern=r"^(\d{4}-?\d\d-?\d\d)?$", description="YYYY-MM-DD.")
    eyes: Laterality | None = None

    def attributes(self) -> dict[str, str]:
        try:
            day = self.date and f"{date.fromisoformat(self.date):%Y%m%d}"
        except ValueError:
            raise InvalidOption("date: it must be a date, as YYYY-MM-DD") from None
        values = {"PatientID": self.patient_id, "PatientName": self.patient_name, "StudyDate": day}
        return {keyword: value for keyword, value in values.items() if value}


def expected_eyes(eyes: Laterality | None) -> Collection[Laterality]:
    return (eyes,) if eyes else SIDES


@router.post(
    "/analyze/study",
    response_model=Study,
    responses=other_replies(*REPORTS) | documented(408, 413, 422, 503),
    openapi_extra=query_of(StudyOptions)
    | form_body(
        "StudyForm",
        dict.fromkeys(_FIELDS, FILES)
        | {name: {"type": "string"} for name in ("patient_id", "patient_name", "date")},
    ),
)
async def analyze_uploaded_study(request: Request, service: CurrentService) -> Response:
    """Answer for one patient. Send images as `left` and `right`, or as `file` if they are tagged.

    `Accept` chooses between JSON, a PDF, a FHIR bundle and a DICOM structured report.
    """
    options = valid_options(StudyOptions, request.query_params)
    queried = service.analyzer.check_options(options.model_dump(exclude={"eyes"}))
    media_type = preferred(request, JSON, *REPORTS)

    def plan(form: Form) -> Job:
        asked = service.options(request, queried, form)
        about = valid_options(About, {"eyes": options.eyes} | form.fields)
        if asked.laterality or options.eyes not in (None, about.eyes):
            raise InvalidOption(
                "laterality, eyes: send images as left and right, and give eyes once"
            )
        if media_type != JSON:
            asked = asked.model_copy(update={"maps": "raw", "explain": False, "preview": False})
        stated, pool = about.attributes(), service.file_pool.map
        visits = Visits(
            service.analyzer, asked, read=service.read, each=pool, pictures=media_type == PDF
        )

        def run() -> Response:
            files = [visits.file(f.data, f.name, _FIELDS[f.field]) for f in form.files]
            return study_reply(visits.read(files, expected_eyes(about.eyes), stated), media_type)

        return Job(service.work_in(form.files), run)

    fields = (*Options.model_fields, *About.model_fields)
    return await service.handle(request, plan, many=True, files=_FIELDS, fields=fields)


@router.post(
    "/identify",
    response_model=Identity,
    responses=documented(408, 413, 422, 503),
    openapi_extra={"requestBody": {"content": {"application/octet-stream": {"schema": FILE}}}},
    dependencies=[Depends(answers_in_json)],
)
async def identify(request: Request, service: CurrentService) -> Response:
    """Say whose a file is by its tags, so that files can be sorted into studies.

    The file's first few megabytes are enough. What it does not state is null.
    """

    def plan(form: Form) -> Job:
        header = header_in(form.files[0].data, service.limits)
        identity = Identity(**identity_of(header), laterality=header.laterality)
        return Job(1, lambda: json_reply(identity))

    return await service.handle(request, plan, fields=())


def study_reply(visit: Visit, media_type: str) -> Response:
    if media_type == JSON:
        return json_reply(visit.study)
    if media_type == FHIR:
        return Response(json.dumps(study_bundle(visit)), media_type=FHIR)
    if media_type == PDF:
        from maculens.documents.pdf import patient_report

        return Response(patient_report(visit), media_type=PDF, headers=attachment("report.pdf"))
    from maculens.documents.series import study_series
    from maculens.documents.structured_report import study_report
    from maculens.documents.study_files import coverage

    hashes = [image.result.source.sha256 for image in visit.images if image.result]
    # Photographs that are not DICOM belong to no study, so the report begins one.
    uid = visit.header.study_uid or derived_uid(visit.header.identity, hashes)
    series = study_series("structured", uid + coverage([image.header for image in visit.images]))
    report = study_report(replace(visit, header=replace(visit.header, study_uid=uid)), series)
    return Response(report.data, media_type=DICOM, headers=attachment("report.dcm"))
