import pytest
from safetensors.torch import load_file, save_file

from tests.support.tiny_llm import greedy, is_idle, open_llm
from tests.support.tiny_models import write_tiny_model
from tokenmill import RequestError

HUGE = 9  # a token whose embedding is beyond float16


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "presence_penalty": 1, "logprobs": 2}])
def test_request_that_overflows_fails_alone(tmp_path, options, device):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    tensors["model.embed_tokens.weight"][HUGE] = 1e6
    save_file(tensors, path)
    params = greedy(seed=0, logit_bias={HUGE: -100}, **options)

    with open_llm(tmp_path, device=device, dtype="float16", skip_tokenizer_init=True) as llm:
        broken, healthy = llm.generate([[1, HUGE, 2], [1, 3, 2]], params)
        with pytest.raises(RequestError, match="overflows float16"):
            llm.generate_async([HUGE], params).result()
        assert is_idle(llm)

    assert (broken.outputs[0].finish_reason, broken.outputs[0].token_ids) == ("error", [])
    assert (healthy.outputs[0].finish_reason, len(healthy.outputs[0].token_ids)) == ("length", 16)
