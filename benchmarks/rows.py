"""What the scripts share: results as named rows, any of which may fail without ending the rest."""

from __future__ import annotations

import json
import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # "row", and either "error" or a "summary" with the figures behind it


def attempt(row: str, measure: Callable[..., Result], *args: Any) -> Result:
    try:
        return {"row": row, **measure(*args)}
    except Exception as error:
        traceback.print_exc()
        return {"row": row, "error": f"{type(error).__name__}: {error}"}


def run_in_process(
    target: Callable[..., None],
    args: Sequence[Any],
    rows: Sequence[str],
    timeout: float,
    record: Callable[[Result], None],
) -> None:
    """`target(*args, connection)` sends a result for each of `rows`.

    Each engine gets a process of its own: its start is a real one, and its crash ends nothing else.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(*args, sender))
    process.start()
    sender.close()
    pending, reason = list(rows), f"no result within {timeout:.0f} s"
    try:
        while pending and receiver.poll(timeout):
            result = receiver.recv()
            pending.remove(result["row"])
            record(result)
    except EOFError:
        reason = "the engine's process ended; its error is above"
    finally:
        process.join(0 if pending else 10)
        process.kill()
        process.join()
    for row in pending:
        record({"row": row, "error": reason})


class ResultLog:
    """Prints and saves each row as it comes, so a run that is cut short keeps what it measured."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.results: list[Result] = []

    def record(self, result: Result) -> None:
        self.results.append(result)
        text = result.get("summary") or f"FAILED: {result['error']}"
        print(f"{result['row']:<25} {text}", flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.results, indent=2) + "\n", encoding="utf-8")

    def figure(self, row: str, name: str) -> Any:
        """None if the row failed or did not run."""
        return next((result.get(name) for result in self.results if result["row"] == row), None)

    def exit_code(self) -> int:
        return int(any("error" in result for result in self.results))
