"""`tokenmill quantize` on a real model. Loading in transformers needs `compressed-tensors`."""

import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny_llm import open_llm
from tests.support.tiny_models import SMOLLM
from tokenmill import SamplingParams
from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.hub import locate
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.cli.main import main
from tokenmill.config.settings import Settings
from tokenmill.tools.corpus import Corpus
from tokenmill.tools.logits import open_scorer
from tokenmill.tools.quantize import job
from tokenmill.tools.quantize.quality import round_inputs_to_fp4
from tokenmill.tools.quantize.survey import survey

pytestmark = pytest.mark.slow

RECIPES = ["fp8", "fp8 --kv-cache fp8", "nvfp4", "nvfp4 --calibration"]
TEXT = (
    "The ferry left at six, before the fog had lifted, and by the time we reached the island the "
    "baker had sold all of his bread. We walked up the hill to the lighthouse instead, where the "
    "keeper gave us tea and told us how the storm of the year before had taken the roof."
)
WEIGHTS_ONLY = {"quantize_activations": False, "kv_cache_dtype": "model"}


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def written(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    flags = ["--no-quality", "--device", "cpu", "--format", *recipe.split()]
    if recipe.endswith("--calibration"):
        (folder / "text").write_text(Corpus.python_reference(1).documents[0].content, "utf-8")
        flags.append(str(folder / "text"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
        patch.setattr(job, "CALIBRATION_TOKENS", 1024)
        main(["quantize", SMOLLM, str(folder / "out"), *flags])
    return folder / "out"


def own_logits(folder, ids, *, fp4_inputs=False, **settings):
    with open_scorer(folder, Settings(device="cpu", dtype="float32", **settings), 64) as scorer:
        if fp4_inputs:
            original = locate(SMOLLM, revision=None, weights=True)
            config = load_config(original, overrides=None, trust_remote_code=False)
            with TensorFiles(original) as files:
                round_inputs_to_fp4(scorer, folder, survey(config, files).linears)
        return scorer.logits(ids)


def error(got, want, dim=None):
    return (got.float() - want).norm(dim=dim) / want.norm(dim=dim)


def test_it_still_answers(written):
    with open_llm(written, kv_cache_memory_bytes=2**25) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=8))
    assert "Paris" in result.outputs[0].text
    assert (written / "README.md").is_file()


@torch.no_grad()
def test_transformers_gives_the_same_logits(recipe, written, monkeypatch):
    library = pytest.importorskip(
        "compressed_tensors", reason="compressed-tensors is not installed"
    )
    ids = AutoTokenizer.from_pretrained(written)(TEXT).input_ids
    weights_only = own_logits(written, ids, **WEIGHTS_ONLY)
    as_written = own_logits(written, ids, fp4_inputs=recipe.endswith("--calibration"))

    def their_logits(dtype):
        model, loading = AutoModelForCausalLM.from_pretrained(
            written, dtype=dtype, output_loading_info=True
        )
        assert not any(loading.values())
        simulated = model(torch.tensor([ids])).logits[0]
        model.apply(library.quantization.disable_quantization)
        return simulated, model(torch.tensor([ids])).logits[0]

    _, stock = their_logits(torch.bfloat16)
    nvfp4 = library.compressors.nvfp4.base  # which would decode to bfloat16 in any model
    unpack = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    monkeypatch.setattr(nvfp4, "unpack_fp4_from_uint8", unpack)
    simulated, decoded = their_logits(torch.float32)

    gap = error(simulated, weights_only)
    errors = {
        "weights only, bfloat16": (error(stock, weights_only), 0.03),
        "weights only": (error(decoded, weights_only), 1e-4),
        # One value that rounds the other way disturbs every later position.
        "as written, best position": (error(as_written, simulated, dim=1).min(), 1e-4),
        "as written, from weights only": (error(as_written, weights_only), 1.3 * gap),
    }
    print(recipe, errors, "as written:", error(as_written, simulated))
    assert all(found <= allowed for found, allowed in errors.values())


def test_fp8_costs_less_than_three_percent_of_perplexity(tokenmill):
    result = tokenmill("quantize", SMOLLM, "out", "--format", "fp8")
    before, after = map(float, re.search(r"Perplexity +(\S+) -> (\S+)", result.out).groups())
    print(result.out)
    assert 3 < before < after < 1.03 * before
