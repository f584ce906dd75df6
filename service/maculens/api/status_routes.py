"""What the service holds and how it is doing: models, probes and metrics."""

from typing import Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from maculens.analysis.results import ModelIdentity
from maculens.analyzer import Analyzer
from maculens.api.negotiation import answers_in_json
from maculens.api.problems import documented
from maculens.api.service import CurrentService
from maculens.bundle.manifest import Thresholds
from maculens.bundle.vocabulary import Vocabulary
from maculens.errors import UnknownModel
from maculens.imaging.header import Modality

models = APIRouter(tags=["models"], dependencies=[Depends(answers_in_json)])
probes = APIRouter(tags=["probes"])


class ModelDescription(ModelIdentity, Vocabulary):
    modality: Modality
    default: bool = Field(description="Whether it answers for its modality when none is named.")
    device: Literal["cuda", "cpu"] = Field(description="Where it really runs.")
    passes: int
    thresholds: dict[str, Thresholds]
    quality: dict[str, Any] = Field(description="What `maculens evaluate` measured.")


class Models(BaseModel):
    models: list[ModelDescription]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@models.get("/v1/models")
async def list_models(service: CurrentService) -> Models:
    """Each model's labels, thresholds, measured quality and device."""
    return Models(models=[_describe(service.analyzer, name) for name in service.analyzer.bundles])


@models.get("/v1/models/{name}", responses=documented(404, 422))
async def get_model(name: str, service: CurrentService) -> ModelDescription:
    if name not in service.analyzer.bundles:
        raise UnknownModel(f"The models are {', '.join(service.analyzer.bundles)}.")
    return _describe(service.analyzer, name)


@probes.get("/health/live")
async def live() -> Health:
    return Health()


@probes.get("/health/ready")
async def ready() -> Health:
    """The port opens only once every model has been checked and warmed up."""
    return Health()


@probes.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: CurrentService) -> Response:
    return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)


def _describe(analyzer: Analyzer, name: str) -> ModelDescription:
    bundle = analyzer.bundles[name]
    manifest = bundle.manifest
    return ModelDescription(
        **dict(manifest.vocabulary),
        name=name,
        version=manifest.version,
        sha256=bundle.sha256,
        modality=manifest.modality,
        default=analyzer.default_bundle(manifest.modality) is bundle,
        device=bundle.device,
        passes=manifest.sampling.passes,
        thresholds=manifest.thresholds,
        quality=manifest.quality,
    )
