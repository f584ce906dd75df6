"""Studies pushed by a PACS, or pulled from it. The DICOM libraries load on first use."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from maculens.analysis.study import Study, summarise_study
from maculens.api.admission import LIGHT, Job, Ticket
from maculens.api.audit import request_id
from maculens.api.negotiation import preferred
from maculens.api.problems import documented
from maculens.api.service import CurrentService, Service, json_reply
from maculens.errors import PacsNotConfigured

if TYPE_CHECKING:
    from maculens.pacs.exchange import Exchange

router = APIRouter(tags=["pacs"])
RECEIPTS = ("application/dicom+json", "application/dicom+xml")
StudyUid = Annotated[str, Path(pattern=r"^[0-9]+(\.[0-9]+)+$", max_length=64)]
PULL_WORK = 64  # a study's size is unknown until it has been fetched
_RECEIPT: dict[str, Any] = {"content": {media_type: {} for media_type in RECEIPTS}}
_store_route = partial(
    router.post,
    response_class=Response,
    responses={
        **documented(408, 413, 422, 501, 502, 503, 504),
        200: {"description": "Every instance was taken.", **_RECEIPT},
        202: {"description": "Some instances failed.", **_RECEIPT},
        409: {"description": "Every instance failed.", **_RECEIPT},
    },
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"multipart/related": {"schema": {"type": "string", "format": "binary"}}},
        }
    },
)


@_store_route("/dicom-web/studies")
async def store_instances(request: Request, service: CurrentService) -> Response:
    """STOW-RS: analyse each instance, store the results in the PACS, then send the receipt."""
    return await _push(request, service, None)


@_store_route("/dicom-web/studies/{uid}")
async def store_study(uid: StudyUid, request: Request, service: CurrentService) -> Response:
    """STOW-RS for one study: an instance of any other fails."""
    return await _push(request, service, uid)


@router.post(
    "/v1/studies/{uid}/analyze",
    response_model=Study,
    responses=documented(404, 413, 422, 501, 502, 503, 504),
)
async def analyze_study(
    uid: StudyUid,
    request: Request,
    service: CurrentService,
    store: Annotated[bool, Query(description="Also store the results in the PACS.")] = False,
) -> Response:
    """Fetch a study from the PACS, and answer for each eye and for the patient."""
    _check_configured(service)

    def run() -> Response:
        with _exchange(service) as exchange:
            return json_reply(summarise_study(uid, exchange.pull(uid, store=store)))

    with Ticket(service.workers) as ticket:
        return await ticket.run(request, lambda: Job(PULL_WORK, run))


async def _push(request: Request, service: Service, study: str | None) -> Response:
    _check_configured(service)
    media_type = preferred(request, *RECEIPTS)

    def run(files: list[bytes]) -> Response:
        from maculens.pacs.receipt import receipt

        with _exchange(service) as exchange:
            instances = [exchange.take(data, study, store=True) for data in files]
        status, body = receipt(instances, xml=media_type.endswith("xml"))
        return Response(body, status, media_type=media_type)

    def plan(files: list[bytes]) -> Job:
        # Always heavy: waiting for the PACS must not hold a worker that photographs need.
        return Job(max(service.work_in(files), LIGHT + 1), lambda: run(files))

    return await service.handle(request, plan, many=True)


def _exchange(service: Service) -> "Exchange":
    from maculens.pacs.client import Pacs
    from maculens.pacs.exchange import Exchange

    return Exchange(Pacs(service.settings, request_id.get()), service.analyzer, service.read)


def _check_configured(service: Service) -> None:
    if not service.settings.pacs_url:
        raise PacsNotConfigured("No PACS is configured. Set MACULENS_PACS_URL.")
