"""The target's own answers, written by the engine and kept in the checkpoint."""

from collections.abc import Callable, Sequence

from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import ModelError
from tokenmill.llm import LLM
from tokenmill.tools.train_draft.checkpoint import Checkpoint
from tokenmill.tools.train_draft.examples import Example, Ids
from tokenmill.tools.train_draft.recipe import DataRecipe
from tokenmill.tools.train_draft.target import Target

# Prompts between two saves: enough to keep the engine's batches full.
PROMPTS_AT_ONCE = {"cpu": 64, "cuda": 8192}
_SETTINGS = ("device", "dtype", "trust_remote_code", "language_model_only", "generation_config")


def answer_all(
    prompts: Sequence[Ids],
    target: Target,
    recipe: DataRecipe,
    checkpoint: Checkpoint,
    tell: Callable[[str], None],
) -> list[Example]:
    """Greedily, up to the end-of-sequence token."""
    answers = checkpoint.read_answers()
    if len(answers) < len(prompts):
        settings = {name: getattr(target.settings, name) for name in _SETTINGS}
        params = SamplingParams(temperature=0, max_tokens=recipe.max_tokens, detokenize=False)
        count = PROMPTS_AT_ONCE[target.device.type]
        with LLM(target.folder, max_model_len=recipe.max_length, **settings) as llm:
            for start in range(len(answers), len(prompts), count):
                tell(f"Answering prompts: {start:,} of {len(prompts):,} done")
                answers += checkpoint.save_answers(
                    start, _answer(llm, prompts[start : start + count], params)
                )
    return [Example.answered(*pair) for pair in zip(prompts, answers, strict=True)]


def _answer(llm: LLM, prompts: Sequence[Ids], params: SamplingParams) -> list[list[int]]:
    llm.reset_prefix_cache()  # a resumed run has none, and must round as this one does
    results = llm.generate([{"prompt_token_ids": each.tolist()} for each in prompts], params)
    outputs = [result.outputs[0] for result in results]
    if any(output.finish_reason not in ("stop", "length") for output in outputs):
        raise ModelError("the model failed to answer a prompt, for the reason logged above")
    return [output.token_ids for output in outputs]
