"""The viewer and the OpenAPI page. Their links are relative, and none leaves this host."""

from importlib import resources
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)
_VIEWER = Path(__file__).parents[1] / "viewer"
_SWAGGER = Path(str(resources.files("fastapi_offline"))) / "static"
_FILES = {path.name: path for path in (*_VIEWER.iterdir(), *_SWAGGER.glob("swagger-ui*"))}
_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'self'"


@router.get("/")
async def viewer() -> Response:
    return FileResponse(_FILES["index.html"], headers={"Content-Security-Policy": _POLICY})


@router.get("/docs")
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Maculens API",
        swagger_js_url="static/swagger-ui-bundle.js",
        swagger_css_url="static/swagger-ui.css",
        swagger_favicon_url="static/icon.svg",
    )


@router.get("/static/{name}")
async def static(name: str) -> Response:
    """Not a mount, which finds nothing once a gateway has stripped the path prefix."""
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[name], headers={"Cache-Control": "no-cache"})
