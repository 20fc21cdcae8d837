"""The scripts that gather the figures of docs/performance.md."""

import importlib
import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_every_part_names_scripts_and_rows_that_exist(script):
    figures, tables = script("figures"), script("tables")
    table = tables.gpu_table(tables.SHAPES)
    rows = [row for model in (*table.engines, table.baseline) for row in tables.row_names(model)]
    for name, part in figures.PARTS.items():
        for command in part.commands:
            _, _, program, *arguments = figures.command_line(command, name, Path("out"))
            assert program == "-m" or Path(program).is_file()
            if program.endswith("run.py") and part.gpu_gigabytes:
                for pattern in arguments[: arguments.index("--json")]:
                    assert any(fnmatch(row, pattern) for row in rows), pattern


def test_a_second_run_repeats_only_the_parts_that_failed(script, tmp_path, capfd):
    figures, folder = script("figures"), tmp_path / "a folder"
    count = tmp_path / "count.py"
    count.write_text("import sys\nopen(sys.argv[1], 'a').write('x')\nprint('a figure')")
    counts = f"{count} {{json}}"
    parts = {
        "fails": figures.Part((counts, f"{tmp_path}/absent.py", counts), gpu_gigabytes=0),
        "works": figures.Part((counts,), gpu_gigabytes=0),
        "too-large": figures.Part((counts,), gpu_gigabytes=10_000),
        "lacks-text": figures.Part((counts,), gpu_gigabytes=0, needs="prose.txt"),
    }

    assert [figures.run_parts(parts, folder) for _ in range(2)] == [False, False]

    runs = {each.stem: len(each.read_text()) for each in folder.glob("*.json")}
    assert runs == {"fails": 2, "works": 1}
    assert (folder / "works.log").read_text() == "a figure\n"
    assert "absent.py" in (folder / "fails.unfinished.log").read_text()
    printed = capfd.readouterr().out
    assert "GPU of 10000 GB" in printed and "prose.txt" in printed


def test_overlapping_kernels_share_the_time_that_passed(script):
    kernels = [(10, 20, "first"), (12, 25, "waits"), (13, 14, "hidden"), (30, 34, "first")]
    times = script("breakdown").charge(reversed(kernels))
    assert +times == {"first": 14, "waits": 5, "idle": 5}


def test_the_frontier_is_drawn_only_from_all_of_its_rows(script, tmp_path):
    pytest.importorskip("matplotlib")
    rows = [{"row": "machine", "name": "A card"}]
    for at_once in script("tables").FRONTIER:
        report = {
            "performance": {"system_output_throughput_tok_s": 50.0 * at_once},
            "streaming_metrics": {"avg_tpot_ms": 20.0, "token_output_speed_tok_s": 50.0},
        }
        name = f"fp8/{at_once}-at-once" if at_once > 1 else "fp8/batch-1"
        rows.append({"row": name, "report": report})

    def plot(rows):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        command = [sys.executable, BENCHMARKS / "frontier.py", "rows.json", "plot.svg"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "no figures for fp8/1024-at-once" in plot(rows[:-1]).stderr
    assert plot(rows).returncode == 0
    assert "A card" in (tmp_path / "plot.svg").read_text()
