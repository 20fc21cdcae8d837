"""The routes."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tokenmill.config.serving import ServerSettings
from tokenmill.errors import TokenmillError
from tokenmill.server.auth import RequireKey
from tokenmill.server.chat import answer_chat
from tokenmill.server.completions import CompletionReply
from tokenmill.server.errors import ApiError
from tokenmill.server.images import ImageIntake, Unopened
from tokenmill.server.intake import Intake
from tokenmill.server.json_body import Schema
from tokenmill.server.model import ServedModel
from tokenmill.server.openapi import Bodies
from tokenmill.server.reply import Reply
from tokenmill.server.responses import EncodedResponse, GeneratedResponse, encode
from tokenmill.server.schemas.chat import ChatRequest
from tokenmill.server.schemas.completions import CompletionRequest
from tokenmill.server.schemas.tokens import DetokenizeRequest, TokenizeRequest
from tokenmill.server.service import Service
from tokenmill.server.tokens import detokenize, tokenize
from tokenmill.version import __version__

T = TypeVar("T")
Work = Callable[[ServedModel, Schema], T | Unopened[T]]


def build_app(model: ServedModel, service: Service, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        version=__version__,
        root_path=(settings.root_path or "").rstrip("/"),
        docs_url=None,  # these two pages would load their scripts from another site
        redoc_url=None,
    )
    bodies = Bodies(app)
    _add_work_routes(app, bodies, model, service, Intake(settings, service.pacer))
    _add_model_routes(app, model)
    _add_status_routes(app, model, service)
    for kind in (ApiError, HTTPException, TokenmillError, Exception):
        app.add_exception_handler(kind, _answer_error)
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)
    if settings.allowed_origins:  # outermost, as browsers ask first and without the key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    return app


def _add_work_routes(
    app: FastAPI, bodies: Bodies, model: ServedModel, service: Service, intake: Intake
) -> None:
    images = ImageIntake(model.sketcher.rules, service.files)

    async def process(http: Request, schema: type[Schema], work: Work[Schema, T]) -> T:
        done = await intake.process(http, schema, lambda body: work(model, body))
        return await images.finish(done, http.receive) if isinstance(done, Unopened) else done

    async def generate(
        http: Request, schema: type[Schema], answer: Work[Schema, Reply]
    ) -> Response:
        arrival_time = time.monotonic()
        with service.preparing():
            reply = await process(http, schema, answer)
        for request in reply.requests:
            request.arrival_time = arrival_time
        return GeneratedResponse(service, reply)

    @app.post("/v1/chat/completions", openapi_extra=bodies.describe(ChatRequest))
    async def create_chat_completion(http: Request) -> Response:
        return await generate(http, ChatRequest, answer_chat)

    @app.post("/v1/completions", openapi_extra=bodies.describe(CompletionRequest))
    async def create_completion(http: Request) -> Response:
        return await generate(http, CompletionRequest, CompletionReply)

    @app.post("/tokenize", openapi_extra=bodies.describe(TokenizeRequest))
    async def text_to_tokens(http: Request) -> Response:
        return EncodedResponse(await process(http, TokenizeRequest, tokenize))

    @app.post("/detokenize", openapi_extra=bodies.describe(DetokenizeRequest))
    async def tokens_to_text(http: Request) -> Response:
        return _json(
            await intake.process(http, DetokenizeRequest, lambda body: detokenize(model, body))
        )


def _add_model_routes(app: FastAPI, model: ServedModel) -> None:
    facts = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenmill",
        "root": model.source,
        "max_model_len": model.max_model_len,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": [{"id": name, **facts} for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return _json({"id": name or model.names[0], **facts})


def _add_status_routes(app: FastAPI, model: ServedModel, service: Service) -> None:
    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        service.check_health()
        return Response()

    @app.get("/health_generate")
    async def generate_one_token() -> Response:
        probe = CompletionRequest.model_validate({"prompt": [0], "max_tokens": 1})
        return GeneratedResponse(service, CompletionReply(model, probe))

    @app.get("/version")
    async def show_version() -> Response:
        return _json({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.for_vllm(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/prometheus/metrics")
    async def trtllm_metrics() -> Response:
        return Response(service.metrics.for_trtllm(), media_type=CONTENT_TYPE_LATEST)


def _json(content: Any) -> Response:
    return EncodedResponse(encode(content))


async def _answer_error(_: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
