"""The engine's process, which is rank 0 if there are several. Its argument is its socket."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from tokenmill.config.settings import Settings
from tokenmill.engine.process.inbox import Inbox
from tokenmill.engine.process.lifetime import die_with_parent, inherited_sockets, kill_own_group
from tokenmill.engine.process.logs import forward_log
from tokenmill.engine.process.messages import (
    Abort,
    Add,
    AddEach,
    Close,
    Command,
    Count,
    Counted,
    Failed,
    Found,
    Notice,
    Ready,
    ResetPrefixCache,
    Start,
    Stepped,
)
from tokenmill.engine.sequencer import each_choice
from tokenmill.garbage import settle_garbage
from tokenmill.runner.timing import PhaseTimer

if TYPE_CHECKING:
    from tokenmill.engine.core import Engine
    from tokenmill.engine.ranks.crew import Crew
    from tokenmill.engine.startup import Startup

logger = logging.getLogger("tokenmill")


class _Parent:
    def __init__(self) -> None:
        [connection] = inherited_sockets()
        self.link = Inbox(connection, Command)

    def send(self, notice: Notice) -> None:
        with suppress(ConnectionError):  # then this process is about to end
            self.link.send(notice)

    def commands(self, *, wait: bool) -> Iterator[Command]:
        """Those that have arrived. With `wait`, at least one."""
        try:
            yield from self.link.commands(wait=wait)
        except ConnectionError:
            kill_own_group()


def main() -> NoReturn:
    die_with_parent()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(2, 1)  # libraries print, and the parent's output may be its results
    parent = _Parent()
    forward_log(logging.INFO, parent.send)
    try:
        _run(parent)
    except BaseException as fault:
        parent.send(Failed.of(fault))
        os._exit(1)  # a device that has faulted may never finish a clean exit
    os._exit(0)


def _exit_with_parent() -> None:
    """The parent holds standard input open. This notices its death even in mid-load."""
    os.read(0, 1)
    kill_own_group()


def _run(parent: _Parent) -> None:
    timer = PhaseTimer()
    [start] = parent.commands(wait=True)
    assert isinstance(start, Start)
    settings = Settings(**start.settings)
    # These import torch.
    from tokenmill.engine.ranks.crew import Crew
    from tokenmill.engine.startup import Startup

    def find_model() -> Startup:
        startup = Startup(start.model, settings, timer)
        parent.send(Found(startup.traits))
        return startup

    timer.mark("imports")
    if settings.tensor_parallel_size == 1:
        startup = find_model()
        _work(startup.load_engine(), startup, parent)
    else:
        with Crew(settings, parent.link) as crew:
            startup = find_model()
            crew.load(startup)
            _work(crew, startup, parent)


def _work(engine: Engine | Crew, startup: Startup, parent: _Parent) -> None:
    startup.load_vocabulary()
    settle_garbage()
    startup.timer.mark("grammars")
    logger.info("the engine started in %s", startup.timer.summary())
    parent.send(Ready.of(engine.info, engine.stats()))
    while _obey(engine, parent):
        stepped = engine.step()
        stats = engine.stats()
        for report in stepped if isinstance(stepped, list) else [stepped]:
            parent.send(Stepped(report, stats))
    engine.close()


def _obey(engine: Engine | Crew, parent: _Parent) -> bool:
    """Waits for a command if there is no work. Returns False when told to close."""
    for command in parent.commands(wait=not engine.has_work):
        match command:
            case Add(specs):
                for whole in specs.unpack():
                    for spec in each_choice(whole):
                        engine.add(spec)
            case AddEach(specs):
                for spec in specs.unpack():
                    engine.add(spec)
            case Abort(sequence_ids):
                for sequence_id in sequence_ids:
                    engine.abort(sequence_id)
            case ResetPrefixCache():
                engine.reset_prefix_cache()
            case Count():
                parent.send(Counted(engine.stats()))
            case Close():
                return False
    return True


if __name__ == "__main__":
    main()
