"""Serve a small random model of each of transformers' causal language models with AutoDeploy.

    PYTHONPATH=src python benchmarks/architectures.py [TYPE ...] [--write docs/models.md]

Whatever is served is compared with transformers on other weights and longer inputs than those of
the engine's own trial. It exits with 1 if any is served wrongly, or fails without a reason.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenmill import LLM, SamplingParams
from tokenmill.autodeploy.shrink import shrink
from tokenmill.autodeploy.skeleton import stock_model
from tokenmill.config.settings import Settings
from tokenmill.engine.startup import Startup
from tokenmill.errors import ModelError
from tokenmill.runner.timing import PhaseTimer

MATCHES, WRONG, UNCOMPARED = "Matches", "SERVED WRONGLY", "Passes the trial, with no further test"
TOLERANCE, MOST_WEIGHTS = 1e-3, 100_000_000
PROMPT_LENGTHS, NEW_TOKENS = (1, 53, 18, 7), 6
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
SETTINGS: dict[str, Any] = {
    "model_impl": "autodeploy",
    "device": "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "generation_config": "none",
    "max_model_len": 64,
    "max_num_batched_tokens": 24,
    "max_num_seqs": 8,
}
# For configs whose defaults leave these out.
FILLERS = {
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
}
REASONS = {
    r"is not valid": "its default config is not valid",
    r"query heads on": "its heads are larger than 256",
    r"has layers of type|convolves": "it has recurrent, convolving or sparse layers",
    r"attention interface": "it does not use transformers' attention interface",
    r"differs from": "the trial finds that it differs",
    r"the checkpoint": "its checkpoints have a layout that is not read",
    r"making a shrunken|cannot be checked": "no shrunken copy can be made for the trial",
    r"building it failed": "transformers cannot build it from its default config",
    r"failed with": "its code does not run on embeddings and a flat batch",
}
OPENING = r"^AutoDeploy cannot serve this \S+: "
TABLE = re.compile(r"(<!-- architectures -->\n).*(<!-- end -->)", re.DOTALL)


def with_few_layers(fields: dict[str, Any], fewest: int) -> dict[str, Any]:
    """But with every kind of layer."""
    kinds = fields.get("layer_types") or []
    count = max([fewest, *(kinds.index(kind) + 1 for kind in kinds)])
    had = {key: fields[key] for key in LAYER_COUNTS if type(fields.get(key)) is int}
    few = fields | {key: min(layers, count) for key, layers in had.items()}
    for key, value in fields.items():
        if isinstance(value, list) and len(value) in had.values():
            few[key] = value[:count]
        elif isinstance(value, dict):
            few[key] = with_few_layers(value, fewest)
    return few


def tiny_config(model_type: str, layers: int = 4, **changes: Any) -> PreTrainedConfig:
    usual = AutoConfig.for_model(model_type, **changes)
    fields = with_few_layers(usual.to_dict(), layers)
    fields |= {key: value for key, value in FILLERS.items() if fields.get(key, 0) is None}
    as_decoder = {"is_decoder": True, "is_encoder_decoder": False}
    fields |= {key: value for key, value in as_decoder.items() if key in fields}
    return shrink(type(usual).from_dict(fields))


def write_model(config: PreTrainedConfig, folder: Path) -> Path:
    with torch.device("meta"):
        if stock_model(config, torch.float32, False).num_parameters() > MOST_WEIGHTS:
            raise MemoryError("it does not shrink")
    torch.manual_seed(1)
    model = stock_model(config, torch.float32, False)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.3)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return folder


def largest_error(llm: LLM, folder: Path) -> float:
    """Of the log-probabilities of the prompts and of greedy answers, and from the best one's."""
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, 20, (n,), generator=generator).tolist() for n in PROMPT_LENGTHS]
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    results = llm.generate(
        prompts, SamplingParams(max_tokens=NEW_TOKENS, **options), use_tqdm=False
    )
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        answer = result.outputs[0]
        text, scores = [*prompt, *answer.token_ids], [*result.prompt_logprobs, *answer.logprobs]
        with torch.no_grad():
            want = stock(torch.tensor([text]), use_cache=False).logits[0].log_softmax(dim=1)
        for position, token in enumerate(text[1:]):
            got = scores[position + 1][token].logprob
            errors.append(got - want[position, token])
            if position >= len(prompt) - 1:
                errors.append(got - want[position].max())
    return float(torch.stack(errors).abs().max())


def outcome_of(model_type: str, folder: Path) -> str:
    try:
        if not write_if_small(model_type, folder):
            (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
            Startup(str(folder), Settings(**SETTINGS), PhaseTimer())
            return UNCOMPARED
        with LLM(folder, **SETTINGS) as llm:
            return MATCHES if largest_error(llm, folder) <= TOLERANCE else WRONG
    except ModelError as error:
        return f"Refused: {re.sub(OPENING, '', str(error))}"


def write_if_small(model_type: str, folder: Path) -> bool:
    try:
        write_model(tiny_config(model_type), folder)
    except Exception:  # transformers' defaults can fail in any way
        return False
    return True


def in_brief(outcome: str) -> str:
    like = (brief for sign, brief in REASONS.items() if re.search(sign, outcome))
    return next((f"Refused: {brief}" for brief in like), outcome)


def table_of(outcomes: dict[str, str]) -> str:
    rows = defaultdict(list)
    for model_type, outcome in outcomes.items():
        rows[in_brief(outcome)].append(f"`{model_type}`")
    ordered = sorted(rows.items(), key=lambda row: (row[0] != MATCHES, -len(row[1])))
    lines = [f"| {outcome} | {len(types)} | {', '.join(types)} |" for outcome, types in ordered]
    intro = f"Of {len(outcomes)} types in transformers {transformers.__version__}:"
    return "\n".join([intro, "", "| Outcome | Count | `model_type` |", "|---|---|---|", *lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the table in this page")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = {}
    for model_type in options.types:
        with tempfile.TemporaryDirectory() as folder:
            outcomes[model_type] = outcome_of(model_type, Path(folder))
        print(f"{model_type:<28} {outcomes[model_type]}", flush=True)
    if page := options.write:
        table = table_of(outcomes)
        page.write_text(TABLE.sub(lambda old: old[1] + table + old[2], page.read_text()))
    return int(WRONG in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
