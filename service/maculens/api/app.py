"""The FastAPI application."""

from fastapi import Depends, FastAPI

from maculens import __version__
from maculens.analysis.results import NOTICE
from maculens.api import analysis_routes, pacs_routes, page_routes, status_routes, study_routes
from maculens.api.keys import require_key
from maculens.api.problems import answer_with_problems, documented
from maculens.api.request_ids import with_request_ids
from maculens.api.service import Service, Shared
from maculens.settings import Settings


def create_app(settings: Settings, shared: Shared | None = None) -> FastAPI:
    """Open and warm up the models, and return the application that serves them."""
    app = bare_app()
    app.root_path = settings.root_path
    app.state.service = service = Service(settings, shared)
    answer_with_problems(app, service)
    app.add_middleware(with_request_ids)
    return app


def bare_app() -> FastAPI:
    """The routes with no models behind them, which is enough for the OpenAPI file."""
    app = FastAPI(
        title="Maculens",
        version=__version__,
        summary="Diagnosis, lesions, maps and referral for fundus photographs and OCT scans.",
        description=NOTICE,
        docs_url=None,
        redoc_url=None,
        # It would hand URLs and errors' messages, which can name a patient, to any OpenTelemetry.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (
        analysis_routes.router,
        study_routes.router,
        pacs_routes.router,
        status_routes.models,
    ):
        app.include_router(
            router, dependencies=[Depends(require_key)], responses=documented(401, 406)
        )
    app.include_router(status_routes.probes)
    app.include_router(page_routes.router)
    return app
