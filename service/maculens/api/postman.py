"""A Postman collection, made from the OpenAPI description."""

import re
from typing import Any

_SCHEMA = "https://schema.getpostman.com/json/collection/v2.1.0/collection.json"


def postman_collection(openapi: dict[str, Any]) -> dict[str, Any]:
    key = [{"key": "key", "value": "X-API-Key"}, {"key": "value", "value": "{{apiKey}}"}]
    return {
        "info": {"name": openapi["info"]["title"], "schema": _SCHEMA},
        "variable": [
            {"key": "baseUrl", "value": "http://127.0.0.1:8000"},
            {"key": "apiKey", "value": ""},
        ],
        "auth": {"type": "apikey", "apikey": key},
        "item": [
            {"name": operation["summary"], "request": _request(method, path, operation)}
            for path, methods in openapi["paths"].items()
            for method, operation in methods.items()
        ],
    }


def _request(method: str, path: str, operation: dict[str, Any]) -> dict[str, Any]:
    path = re.sub(r"\{(\w+)\}", r":\1", path)
    url: dict[str, Any] = {
        "raw": "{{baseUrl}}" + path,
        "host": ["{{baseUrl}}"],
        "path": path.split("/")[1:],
    }
    for parameter in operation.get("parameters", []):
        default = parameter["schema"].get("default")
        url.setdefault("query" if parameter["in"] == "query" else "variable", []).append(
            {
                "key": parameter["name"],
                "value": "" if default is None else str(default).lower(),
                "description": parameter.get("description", ""),
                "disabled": not parameter["required"],
            }
        )
    request = {
        "method": method.upper(),
        "url": url,
        "description": operation.get("description", ""),
    }
    if content := operation.get("requestBody", {}).get("content"):
        form = {"mode": "formdata", "formdata": [{"key": "file", "type": "file"}]}
        request["body"] = form if "multipart/form-data" in content else {"mode": "file", "file": {}}
    return request
