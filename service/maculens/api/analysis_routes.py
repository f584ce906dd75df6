"""Images in, results out."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from maculens.analysis.results import Analysis, Options, Problem
from maculens.api.admission import Job
from maculens.api.negotiation import preferred
from maculens.api.problems import documented
from maculens.api.service import CurrentService, json_reply
from maculens.documents.fhir import fhir_bundle
from maculens.errors import RequestError
from maculens.imaging.decoding import open_source

JSON, DICOM, FHIR = "application/json", "application/dicom", "application/fhir+json"
router = APIRouter(prefix="/v1", tags=["analysis"])
_FILE = {"type": "string", "format": "binary"}
_PROBLEMS = documented(408, 413, 415, 422, 503)


class Batch(BaseModel):
    results: list[Analysis | Problem] = Field(description="One for each file, in their order.")


def _body(file: dict[str, Any], **other_types: Any) -> dict[str, Any]:
    form = {"schema": {"type": "object", "properties": {"file": file}, "required": ["file"]}}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": form, **other_types}}
    }


@router.post(
    "/analyze",
    response_model=Analysis,
    responses={200: {"content": {DICOM: {}, FHIR: {}}}, **documented(406), **_PROBLEMS},
    openapi_extra=_body(_FILE, **{"application/octet-stream": {"schema": _FILE}}),
)
async def analyze(
    request: Request, options: Annotated[Options, Query()], service: CurrentService
) -> Response:
    """Analyse a fundus photograph, B-scan or OCT volume, sent as the field `file` or as the body.

    `Accept` chooses between JSON, a DICOM structured report and a FHIR bundle.
    """
    service.analyzer.check_options(dict(options))
    media_type = preferred(request, JSON, DICOM, FHIR)

    def plan(files: list[bytes]) -> Job:
        source = open_source(files[0], service.limits)

        def run() -> Response:
            analysis = service.read(source, options)
            if media_type == JSON:
                return json_reply(analysis)
            vocabulary = service.analyzer.vocabulary_of(analysis)
            if media_type == FHIR:
                return Response(
                    json.dumps(fhir_bundle(analysis, source.header, vocabulary)), media_type=FHIR
                )
            from maculens.documents.identity import to_bytes
            from maculens.documents.structured_report import structured_report

            return Response(
                to_bytes(structured_report(analysis, source.header, vocabulary)), media_type=DICOM
            )

        return Job(source.work, run)

    return await service.handle(request, plan)


@router.post(
    "/analyze/batch",
    response_model=Batch,
    responses=_PROBLEMS,
    openapi_extra=_body({"type": "array", "items": _FILE}),
)
async def analyze_batch(
    request: Request, options: Annotated[Options, Query()], service: CurrentService
) -> Response:
    """Analyse each `file` field. A bad file gets a problem in its place, and fails no other."""
    service.analyzer.check_options(dict(options))

    def outcome(data: bytes) -> Analysis | Problem:
        try:
            return service.read(open_source(data, service.limits), options)
        except RequestError as error:
            return service.report(Problem.of(error))

    def plan(files: list[bytes]) -> Job:
        return Job(
            service.work_in(files),
            lambda: json_reply(Batch(results=[*service.file_crew.map(outcome, files)])),
        )

    return await service.handle(request, plan, many=True)
