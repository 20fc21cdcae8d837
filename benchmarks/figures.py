"""Measure the figures of docs/performance.md again, in parts of a few minutes each.

    PYTHONPATH=src python benchmarks/figures.py FOLDER [PART ...]

Each part leaves its log and its figures in FOLDER. One that is complete there is not run again,
so the same command goes on after a failure or an interruption.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import torch
from tables import SHAPES, SMOLLM

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Part:
    commands: tuple[str, ...]  # a script of this folder, or tokenmill; then its arguments
    gpu_gigabytes: int = 80  # 0 for a part that is about the CPU
    needs: str | None = None  # a file that the user brings, in the folder of results


def rows(*patterns: str, gpu_gigabytes: int = 80) -> Part:
    return Part((f"run.py {' '.join(patterns)} --json {{json}} --verbose",), gpu_gigabytes)


def script(command: str, gpu_gigabytes: int = 80) -> Part:
    return Part((f"{command} --json {{json}}",), gpu_gigabytes)


def throughput(input_len: int, output_len: int, requests: int) -> Part:
    command = (
        "tokenmill bench throughput {shapes}/llama-3.1-8b-fp8 --load-format dummy "
        f"--input-len {input_len} --output-len {output_len} --num-requests {requests}"
    )
    return Part((f"{command} --report-json {{json}}",))


QUANTIZED = {
    "fp8": "--format fp8",
    "fp8-kv": "--format fp8 --kv-cache fp8",
    "fp8-bf16": "--format fp8 --dtype bfloat16",
    "nvfp4": "--format nvfp4",
    "nvfp4-calibrated": "--format nvfp4 --calibration {folder}/opticks-rest.txt",
}
PARTS = {
    "latency": Part((*rows("fp8/*").commands, "frontier.py {json} {folder}/frontier.svg")),
    "short": throughput(128, 128, 8000),
    "long-output": throughput(1000, 1000, 1500),
    "long-input": throughput(2048, 128, 1000),
    "breakdown": script("breakdown.py"),
    "layers": script("layers.py"),
    "bf16": rows("bf16/*", "transformers/*"),
    **{name: rows(f"{name}/*") for name in ("fp8-block", "nvfp4", "int4")},
    **{name: rows(f"{name}-fp8/*") for name in ("mixtral", "qwen3-moe")},
    "scout-nvfp4": rows("scout-nvfp4/batch-1", "scout-nvfp4/prefill"),
    "scout-fp8": rows("scout-fp8/batch-1", "scout-fp8/prefill", gpu_gigabytes=140),
    "autodeploy": rows("autodeploy-fp8/*", "fp8/batch-1", "fp8/1000-requests"),
    "counting": Part(("counting.py --rounds 5",)),
    "long-prompt": script("long_prompt.py"),
    "images": script("images.py"),
    "draft-cost": script("speculation.py cost --output-len 384"),
    "draft-gain": Part(
        (
            "small_model.py {folder}/linux-doc.txt {folder}/small --seconds 90",
            "tokenmill train-draft {folder}/small {folder}/head "
            "--data {folder}/small/prompts.jsonl --max-tokens 96 --overwrite",
            "speculation.py gain {folder}/small {folder}/head --json {json}",
        ),
        needs="linux-doc.txt",
    ),
    "http": script(f"serving.py --model {{shapes}}/llama-3.1-8b-fp8 --tokenizer {SMOLLM}"),
    "cpu": script("run.py --table cpu", gpu_gigabytes=0),
    "balance": Part(("balance.py",), gpu_gigabytes=0),
    "quantization": Part(
        tuple(
            f"tokenmill quantize {SMOLLM} {{folder}}/{name} --device cpu --overwrite "
            f"--quality-text {{folder}}/opticks.txt {flags}"
            for name, flags in QUANTIZED.items()
        ),
        gpu_gigabytes=0,
        needs="opticks.txt",
    ),
}


def command_line(command: str, name: str, folder: Path) -> list[str]:
    places = {"folder": folder, "json": folder / f"{name}.json", "shapes": SHAPES}
    program, *arguments = (word.format(**places) for word in shlex.split(command))
    start = ["-m", program] if program == "tokenmill" else [str(HERE / program)]
    return [sys.executable, "-u", *start, *arguments]


def obstacle(part: Part, folder: Path) -> str | None:
    memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    if memory < part.gpu_gigabytes * 1e9:
        return f"it needs a GPU of {part.gpu_gigabytes} GB"
    if part.needs and not (folder / part.needs).exists():
        return f"it needs {folder / part.needs}, which docs/performance.md describes"
    return None


def run_part(name: str, part: Part, folder: Path) -> bool:
    """The log gets its final name once every command has succeeded."""
    unfinished = folder / f"{name}.unfinished.log"
    with unfinished.open("wb") as log:
        for command in part.commands:
            line = command_line(command, name, folder)
            with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log) as process:
                for text in process.stdout or ():
                    for out in (log, sys.stdout.buffer):
                        out.write(text)
                        out.flush()
            if process.returncode:
                print(f"FAILED: {shlex.join(line)}; see {unfinished}", flush=True)
                return False
    unfinished.replace(folder / f"{name}.log")
    return True


def run_parts(parts: dict[str, Part], folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    succeeded = True
    for name, part in parts.items():
        reason = "it is complete" if (folder / f"{name}.log").exists() else obstacle(part, folder)
        print(f"== {name}: left out, as {reason}" if reason else f"== {name}", flush=True)
        if not reason:
            succeeded &= run_part(name, part, folder)
    return succeeded


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    options = parser.parse_args()
    for pattern in options.parts:
        if not any(fnmatch(name, pattern) for name in PARTS):
            parser.error(f"no part matches {pattern!r}; the parts are {', '.join(PARTS)}")
    patterns = options.parts or ["*"]
    chosen = {n: part for n, part in PARTS.items() if any(fnmatch(n, each) for each in patterns)}
    return int(not run_parts(chosen, options.folder))


if __name__ == "__main__":
    sys.exit(main())
