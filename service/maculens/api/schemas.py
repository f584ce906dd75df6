"""OpenAPI descriptions of the queries and bodies that the routes read and write for themselves."""

from typing import Any

from pydantic import BaseModel

FILE = {"type": "string", "format": "binary"}
FILES = {"type": "array", "items": FILE}


def form_body(
    title: str, fields: dict[str, Any], *required: str, **other_types: Any
) -> dict[str, Any]:
    schema = {"title": title, "type": "object", "properties": fields, "required": list(required)}
    content = {"multipart/form-data": {"schema": schema}, **other_types}
    return {"requestBody": {"required": True, "content": content}}


def query_of(model: type[BaseModel]) -> dict[str, Any]:
    """FastAPI's own reading of a model from the query takes a third of a millisecond."""
    parameters = []
    for name, schema in model.model_json_schema()["properties"].items():
        described = {"schema": schema, "description": schema["description"]}
        parameters.append({"name": name, "in": "query", "required": False} | described)
    return {"parameters": parameters}


def other_replies(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {each: {"schema": FILE} for each in media_types}}}


def attachment(name: str) -> dict[str, str]:
    """Swagger UI saves a reply unharmed only if it comes as one."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}
