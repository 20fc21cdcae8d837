"""Measure what drafting costs, and what a trained head gains. See docs/speculation.md.

    PYTHONPATH=src python benchmarks/speculation.py cost [MODEL HEAD]
    PYTHONPATH=src python benchmarks/speculation.py gain MODEL HEAD

`cost` has random weights, by default in the shapes of Llama-3.1-8B in FP8 and its head, whose
drafts are then useless. `gain` takes a head from `tokenmill train-draft`, and answers its held-out
prompts one at a time.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from rows import Result, ResultLog, attempt

from tokenmill import LLM, RequestOutput, SamplingParams
from tokenmill.bench.driver import bench_sampling, run_requests
from tokenmill.bench.workload import random_requests
from tokenmill.tools.train_draft.acceptance import DRAFTS, repeated_share

SHAPES = Path(__file__).parent / "shapes"
RANDOM = {"load_format": "dummy", "skip_tokenizer_init": True}
CONCURRENCIES = (1, 16, 128)
PROMPT_TOKENS = 128


@dataclass(frozen=True)
class Engine:
    name: str
    settings: dict[str, Any]
    concurrencies: Sequence[int]

    def rows(self) -> list[str]:
        return [f"{self.name}/{each}-at-once" for each in self.concurrencies]


def engines_for(options: argparse.Namespace) -> list[Engine]:
    head = {"model": str(options.head), "num_speculative_tokens": DRAFTS}
    ngram, pinned = {"method": "ngram"}, {"adaptive_depth": False}
    kinds = {"plain": None, "pinned": head | pinned, "adaptive": head}
    if options.mode == "gain":
        kinds |= {"ngram-pinned": ngram | pinned, "ngram": ngram}
    common = (RANDOM if options.mode == "cost" else {}) | options.settings
    return [
        Engine(
            name,
            common | {"speculative_config": speculation},
            options.concurrency if options.mode == "cost" else [1],
        )
        for name, speculation in kinds.items()
    ]


def measure(engine: Engine, options: argparse.Namespace) -> Iterator[Result]:
    sampling = replace(bench_sampling(), **options.sampling)
    with LLM(options.model, **engine.settings) as llm:
        for row, concurrency in zip(engine.rows(), engine.concurrencies, strict=True):
            if options.mode == "cost":
                yield attempt(row, measure_cost, llm, concurrency, options.output_len, sampling)
            else:
                yield attempt(row, measure_gain, llm, options.head, options.max_prompts)


def measure_cost(llm: LLM, concurrency: int, output_len: int, sampling: SamplingParams) -> Result:
    lengths = 3 * concurrency * [(PROMPT_TOKENS, output_len)]
    requests = random_requests(lengths, llm._frontend.info.vocab_size, seed=0)
    run = run_requests(llm._frontend, requests, sampling, concurrency=concurrency, warmup=1)
    timed = run.measurements
    seconds = max(each.finished for each in timed) - min(each.submitted for each in timed)
    steps = sum((each.output_len - 1) / (each.acceptance_length or 1) for each in timed)
    step_ms = 1000 * sum(each.finished - each.first_token for each in timed) / steps
    drafts = f"{run.accepted_tokens:,} of {run.draft_tokens:,} drafts stood"
    return {
        "summary": f"{step_ms:.3f} ms a step; {drafts}",
        "output_tok_s": len(timed) * output_len / seconds,
        "step_ms": step_ms,
    }


def measure_gain(llm: LLM, head: Path, max_prompts: int | None) -> Result:
    def answer(line: dict[str, Any]) -> RequestOutput:
        params = SamplingParams(temperature=0, max_tokens=line["max_tokens"], repetition_penalty=1)
        prompt = {"prompt_token_ids": line["prompt_token_ids"]}
        return llm.generate([prompt], params, use_tqdm=False)[0]

    lines = list(map(json.loads, (head / "held_out.jsonl").read_text().splitlines()))[:max_prompts]
    started = time.perf_counter()
    results = list(map(answer, lines))
    seconds = time.perf_counter() - started
    answers = [list(each.outputs[0].token_ids) for each in results]
    acceptance = fmean(each.metrics.acceptance_length or 1 for each in results)
    repeated = repeated_share(answers)
    return {
        "summary": f"acceptance length {acceptance:.3f}; {repeated:.1%} of 4-grams repeat",
        "output_tok_s": sum(map(len, answers)) / seconds,
        "acceptance_length": acceptance,
        "answers": answers,
    }


def beside_plain(result: Result, log: ResultLog) -> Result:
    if "error" in result:
        return result
    plain_row, notes = "plain/" + result["row"].partition("/")[2], []
    if plain_rate := log.figure(plain_row, "output_tok_s"):
        notes.append(f"{result['output_tok_s'] / plain_rate:.3f} times plain speed")
    if plain_step := log.figure(plain_row, "step_ms"):
        notes.append(f"a step is {result['step_ms'] / plain_step:.3f} plain ones")
    if plain_answers := log.figure(plain_row, "answers"):
        same = sum(a == b for a, b in zip(result["answers"], plain_answers, strict=True))
        notes.append(f"{same} of {len(plain_answers)} answers are the same")
    summary = "; ".join([f"{result['output_tok_s']:9,.1f} tok/s", result["summary"], *notes])
    return result | {"summary": summary}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("mode", choices=["cost", "gain"])
    add("model", nargs="?", default=str(SHAPES / "llama-3.1-8b-fp8"))
    add("head", nargs="?", type=Path, default=SHAPES / "llama-3.1-8b-eagle3")
    add("--concurrency", type=int, nargs="+", default=CONCURRENCIES, metavar="N", help="for cost")
    add("--output-len", type=int, default=512, metavar="N", help="for cost")
    add("--sampling", type=json.loads, default={}, metavar="JSON", help="for cost")
    add("--max-prompts", type=int, metavar="N", help="for gain")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="extra engine settings")
    add("--json", type=Path, metavar="FILE", help="also save every figure here")
    options = parser.parse_args()
    log = ResultLog(options.json)
    for engine in engines_for(options):
        for result in measure(engine, options):
            log.record(beside_plain(result, log))
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
