"""Request bodies for /openapi.json. FastAPI cannot see them, since worker threads parse them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"


class Bodies:
    def __init__(self, app: FastAPI) -> None:
        self._schemas: list[type[BaseModel]] = []
        self._describe_routes = app.openapi
        app.openapi = self._describe_all  # type: ignore[method-assign]

    def describe(self, schema: type[BaseModel]) -> dict[str, Any]:
        """A route's `openapi_extra`."""
        self._schemas.append(schema)
        content = {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}
        return {"requestBody": {"required": True, "content": {"application/json": content}}}

    def _describe_all(self) -> dict[str, Any]:
        document = self._describe_routes()  # cached by FastAPI
        known = document.setdefault("components", {}).setdefault("schemas", {})
        if self._schemas:
            wanted: Any = [(schema, "validation") for schema in self._schemas]
            known |= models_json_schema(wanted, ref_template=_REFERENCE)[1]["$defs"]
            self._schemas = []
        return document
