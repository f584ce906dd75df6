"""Images in, results out."""

import json

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field

from maculens.analysis.results import Analysis, Options, Problem
from maculens.analysis.study import Instance
from maculens.api.admission import Job
from maculens.api.negotiation import DICOM, FHIR, JSON, answers_in_json, preferred
from maculens.api.problems import documented
from maculens.api.schemas import FILE, FILES, attachment, form_body, other_replies, query_of
from maculens.api.service import CurrentService, json_reply
from maculens.api.uploads import Form, Upload
from maculens.documents.fhir import image_bundle
from maculens.documents.visit import Image
from maculens.errors import MalformedUpload, NoDicomReport, RequestError
from maculens.imaging.decoding import open_source

router = APIRouter(prefix="/v1", tags=["analysis"])
_PROBLEMS = documented(408, 413, 415, 422, 503)


class Batch(BaseModel):
    results: list[Analysis | Problem] = Field(description="One for each file, in their order.")


@router.post(
    "/analyze",
    response_model=Analysis,
    responses=other_replies(DICOM, FHIR) | _PROBLEMS,
    openapi_extra=query_of(Options)
    | form_body(
        "ImageForm", {"file": FILE}, "file", **{"application/octet-stream": {"schema": FILE}}
    ),
)
async def analyze(request: Request, service: CurrentService) -> Response:
    """Analyse a fundus photograph, B-scan or OCT volume, sent as the field `file` or as the body.

    `Accept` chooses between JSON, a DICOM structured report and a FHIR bundle.
    """
    options = service.analyzer.check_options(request.query_params)
    media_type = preferred(request, JSON, DICOM, FHIR)

    def plan(form: Form) -> Job:
        if len(form.files) > 1:
            raise MalformedUpload(
                "The upload holds several files. Send them to /v1/analyze/batch or /study."
            )
        asked, source = (
            service.options(request, options, form),
            open_source(form.files[0].data, service.limits),
        )

        def run() -> Response:
            analysis = service.read(source, asked)
            if media_type == JSON:
                return json_reply(analysis)
            instance = Instance(outcome="analysed", laterality=analysis.laterality, result=analysis)
            image = Image(instance, source.header, service.analyzer.vocabulary_of(analysis))
            if media_type == FHIR:
                return Response(json.dumps(image_bundle(image)), media_type=FHIR)
            if analysis.status == "unsupported":
                raise NoDicomReport(f"An unsupported picture gets no report. {analysis.detail}")
            from maculens.documents.structured_report import image_report

            return Response(
                image_report(image).data, media_type=DICOM, headers=attachment("report.dcm")
            )

        return Job(source.work, run)

    return await service.handle(request, plan)


@router.post(
    "/analyze/batch",
    response_model=Batch,
    responses=_PROBLEMS,
    openapi_extra=query_of(Options) | form_body("BatchForm", {"file": FILES}, "file"),
    dependencies=[Depends(answers_in_json)],
)
async def analyze_batch(request: Request, service: CurrentService) -> Response:
    """Analyse each `file` field. A bad file gets a problem in its place, and fails no other."""
    options = service.analyzer.check_options(request.query_params)

    def plan(form: Form) -> Job:
        asked = service.options(request, options, form)

        def outcome(file: Upload) -> Analysis | Problem:
            try:
                return service.read(open_source(file.data, service.limits), asked)
            except RequestError as error:
                return service.report(Problem.of(error))

        return Job(
            service.work_in(form.files),
            lambda: json_reply(Batch(results=[*service.file_pool.map(outcome, form.files)])),
        )

    return await service.handle(request, plan, many=True)
