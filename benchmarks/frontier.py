"""Plot each user's speed against the total, from the rows that `run.py --json` has saved.

python benchmarks/frontier.py RESULTS.json docs/frontier.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from tables import FRONTIER

from tokenmill.bench.saving import check_plot, save_plot
from tokenmill.bench.serve.plot import draw
from tokenmill.errors import TokenmillError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    rows = {each["row"]: each for each in json.loads(options.results.read_text(encoding="utf-8"))}
    names = {n: f"fp8/{n}-at-once" if n > 1 else "fp8/batch-1" for n in FRONTIER}
    if missing := [name for name in names.values() if "report" not in rows.get(name, {})]:
        parser.error(f"{options.results} has no figures for {', '.join(missing)}")
    runs = [
        rows[name]["report"] | {"load": {"concurrency": concurrency, "num_failed": 0}}
        for concurrency, name in names.items()
    ]
    title = f"Llama-3.1-8B's shape in FP8, 128/128, {rows['machine']['name']}"
    try:
        check_plot(options.plot)
        save_plot(options.plot, draw({"server": {"model": title}, "runs": runs}))
    except TokenmillError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
