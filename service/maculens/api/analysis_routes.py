"""Images in, results out."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from maculens.api.problems import documented
from maculens.api.service import CurrentService
from maculens.api.uploads import Upload
from maculens.results import Analysis, Options

router = APIRouter(prefix="/v1", tags=["analysis"])
_FILE = {"type": "string", "format": "binary"}
_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}
        },
        "application/octet-stream": {"schema": _FILE},
    },
}


@router.post(
    "/analyze",
    response_model=Analysis,
    responses=documented(408, 413, 415, 422, 503),
    openapi_extra={"requestBody": _BODY},
)
async def analyze(
    request: Request, options: Annotated[Options, Query()], service: CurrentService
) -> Response:
    """Analyse one fundus photograph or OCT scan, sent as the field `file` or as the body."""

    def work(upload: Upload) -> Response:
        analysis = service.analyze(upload.file(), options)
        return Response(analysis.model_dump_json(), media_type="application/json")

    return await service.handle(request, work)
