"""Studies pushed by a PACS, or pulled from it. The DICOM libraries load on first use."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from maculens.analysis.results import Analysis, Options
from maculens.analysis.study import Study
from maculens.analyzer import Canvases
from maculens.api.admission import LIGHT, Job, Ticket
from maculens.api.negotiation import JSON, PDF, preferred
from maculens.api.problems import documented
from maculens.api.schemas import FILE, other_replies
from maculens.api.service import CurrentService, Service
from maculens.api.study_routes import REPORTS, Eyes, expected_eyes, study_reply
from maculens.api.uploads import Form
from maculens.audit import request_id
from maculens.errors import PacsNotConfigured
from maculens.imaging.source import Source
from maculens.visits import Visits

router = APIRouter(tags=["pacs"])
RECEIPTS = ("application/dicom+json", "application/dicom+xml")
StudyUid = Annotated[str, Path(pattern=r"^[0-9]+(\.[0-9]+)+$", max_length=64)]
PULL_WORK = 64  # a study's size is unknown until it has been fetched
_RECEIPT: dict[str, Any] = {"content": {RECEIPTS[0]: {"schema": {}}, RECEIPTS[1]: {}}}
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
            "description": "multipart/related, with a DICOM file in each part; or one bare file.",
            "content": {"application/octet-stream": {"schema": FILE}},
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
    responses=other_replies(*REPORTS) | documented(404, 413, 422, 501, 502, 503, 504),
)
async def analyze_study(
    uid: StudyUid,
    request: Request,
    service: CurrentService,
    store: Annotated[bool, Query(description="Also store the report in the PACS.")] = False,
    eyes: Eyes = None,
) -> Response:
    """Fetch a study from the PACS, and answer for each eye and for the patient."""
    _check_configured(service)
    media_type = preferred(request, JSON, *REPORTS)

    def read(source: Source, asked: Options, *, canvases: Canvases | None) -> Analysis:
        try:
            return service.read(source, asked, canvases=canvases)
        finally:
            ticket.release()  # one volume's bytes are let go before the next is fetched

    def run() -> Response:
        from maculens.pacs import exchange
        from maculens.pacs.client import Pacs

        visits = Visits(service.analyzer, read=read, pictures=store or media_type == PDF)
        with Pacs(service.settings, request_id.get(), ticket.hold) as pacs:
            listed = pacs.list_study(uid)
            visit = exchange.pull(pacs, visits, uid, listed, expected_eyes(eyes))
            if store:
                exchange.report(pacs, visit, listed)
        return study_reply(visit, media_type)

    with Ticket(service.workers) as ticket:
        return await ticket.run(request, lambda: Job(PULL_WORK, run))


async def _push(request: Request, service: Service, study: str | None) -> Response:
    _check_configured(service)
    media_type = preferred(request, *RECEIPTS, JSON)

    def run(files: list[bytes]) -> Response:
        from maculens.pacs.client import Pacs, study_path
        from maculens.pacs.exchange import take
        from maculens.pacs.receipt import receipt

        visits = Visits(
            service.analyzer, read=service.read, each=service.file_pool.map, pictures=True
        )
        with Pacs(service.settings, request_id.get()) as pacs:
            images = take(pacs, visits, files, study)
        # The service keeps nothing: an instance is in the PACS that sent it.
        url, headers = service.settings.pacs_root, [image.header for image in images]
        studies = {header.study_uid for header in headers if header.study_uid}
        status, body = receipt(
            [image.instance for image in images],
            [url + study_path(h.study_uid, h.series_uid, h.instance_uid) for h in headers],
            url + study_path(*studies) if len(studies) == 1 else None,
            xml=media_type.endswith("xml"),
        )
        return Response(body, status, media_type=media_type)

    def plan(form: Form) -> Job:
        # Always heavy: waiting for the PACS must not hold a worker that photographs need.
        work = max(service.work_in(form.files), LIGHT + 1)
        return Job(work, lambda: run([file.data for file in form.files]))

    return await service.handle(request, plan, many=True, fields=())


def _check_configured(service: Service) -> None:
    if not service.settings.pacs_url:
        raise PacsNotConfigured("No PACS is configured. Set MACULENS_PACS_URL.")
