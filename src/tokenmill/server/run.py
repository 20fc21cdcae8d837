"""The server's life: start, serve, and stop for a signal or for the engine's death."""

import asyncio
import logging
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import uvloop

from tokenmill.config.serving import ServerSettings
from tokenmill.config.settings import Settings
from tokenmill.engine.process.parent import EngineProcess
from tokenmill.engine.router import Router
from tokenmill.engine.sequencer import Sequencer
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import RequestError
from tokenmill.garbage import settle_garbage
from tokenmill.server.app import build_app
from tokenmill.server.limits import FILES_HELD
from tokenmill.server.listening import Listener
from tokenmill.server.metrics import Metrics
from tokenmill.server.model import ModelText, ServedModel
from tokenmill.server.service import Service
from tokenmill.text.grammar import Grammars

logger = logging.getLogger(__name__)

_FAREWELL_S = 1  # for open requests to be told why they end
_SWITCH_INTERVAL_S = 0.001  # the longest that the event loop waits for a busy worker thread


def serve(model: str, settings: Settings, server: ServerSettings) -> None:
    """Returns after SIGTERM or SIGINT. Raises EngineError if the engine fails."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Not run(), which would wait for worker threads on the way out.
    loop = uvloop.new_event_loop()
    loop.run_until_complete(_serve(model, settings, server, Listener(server)))


async def _serve(
    source: str, settings: Settings, server: ServerSettings, listener: Listener
) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    told_to_stop = asyncio.create_task(signals.get())
    engine = EngineProcess(settings)
    starting = asyncio.create_task(_start(engine, source, settings, server))
    try:
        await _first_of([starting, told_to_stop])
        if told_to_stop.done():
            return
        model, service = starting.result()
        http = listener.open(build_app(model, service, server))
        settle_garbage()
        serving = asyncio.create_task(http.serve([listener.socket]))
        logger.info("serving %s on %s", model.names[0], listener.url)
        await _first_of([serving, told_to_stop, engine.ended])

        service.stop_accepting()
        drained = asyncio.create_task(http.drain())
        if not engine.ended.done():
            logger.info("stopping; open requests have %g s to finish", server.shutdown_timeout)
            told_again = asyncio.create_task(signals.get())
            await _first_of([drained, told_again, engine.ended], server.shutdown_timeout)
            told_again.cancel()
        failure = engine.ended.result() if engine.ended.done() else None
        await engine.close()
        await _first_of([serving], _FAREWELL_S)
        drained.cancel()
        if failure is not None:
            raise failure
    finally:
        starting.cancel()
        told_to_stop.cancel()
        engine.kill()


async def _start(
    engine: EngineProcess, source: str, settings: Settings, server: ServerSettings
) -> tuple[ServedModel, Service]:
    traits = await engine.start(source)
    text, grammars = await asyncio.to_thread(_load_text, traits, settings, server)
    if text.dialect is not None:
        logger.info("%s", text.dialect)
    ready = await engine.ready()

    tokenizer = text.optional_tokenizer
    preparer = traits.preparer(tokenizer, grammars, settings, ready.info.max_model_len)
    model = ServedModel(source, server.served_model_name, text, preparer)
    service = Service(
        engine,
        Router(tokenizer),
        Sequencer(traits.eos_ids, settings.seed),
        Metrics(model.names[0], ready.stats),
        capacity=ready.info.max_num_seqs + server.max_queued_requests,
        file_bytes=FILES_HELD * max(settings.max_image_bytes, server.max_body_size),
    )
    return model, service


def _load_text(
    traits: ModelTraits, settings: Settings, server: ServerSettings
) -> tuple[ModelText, Grammars | None]:
    tokenizer = traits.load_tokenizer(settings)
    if grammars := traits.grammars(tokenizer):
        with suppress(RequestError):  # requests for structured output will be told
            grammars.load_vocabulary()
    return ModelText(tokenizer, server), grammars


async def _first_of(events: Iterable[asyncio.Future[Any]], timeout: float | None = None) -> None:
    await asyncio.wait(events, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
