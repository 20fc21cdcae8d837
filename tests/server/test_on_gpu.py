import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from tests.support.engines import load_reference, random_prompts, reference_logits
from tests.support.servers import COMPLETIONS, serving, wait_until


@pytest.mark.gpu
def test_free_and_constrained_requests_share_a_gpu(model_folder):
    reference = load_reference(model_folder)
    size = len(AutoTokenizer.from_pretrained(model_folder))

    def check_free(prompt):
        body = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        (choice,) = server.complete(prompt, echo=True, **body)["choices"]
        tokens = prompt + choice["token_ids"]
        scores = reference_logits(reference, tokens[:-1]).log_softmax(-1)
        assert choice["token_ids"] == scores[len(prompt) - 1 :, :size].argmax(-1).tolist()
        expected = scores[range(len(scores)), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)

    def check_constrained(prompt):
        pattern = rf"[a-f]{{{len(prompt) % 9 + 1}}}-[0-9]{{4}}"
        chunks = server.stream(COMPLETIONS, prompt=prompt, guided_regex=pattern)
        assert re.fullmatch(pattern, "".join(chunk["choices"][0]["text"] for chunk in chunks))

    flags = "--device", "cuda", "--dtype", "float32", "--max-num-seqs", 16
    with serving(model_folder, *flags, rigged=False) as server, ThreadPoolExecutor(24) as clients:
        checks = [
            clients.submit(check, prompt)
            for prompt in random_prompts(range(1, 80, 3))
            for check in (check_free, check_constrained)
        ]
        for check in checks:
            check.result()
        wait_until(server.is_idle)
