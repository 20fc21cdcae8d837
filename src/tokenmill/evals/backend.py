"""The model `tokenmill` of lm-eval. Importing this registers it."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tokenmill.errors import EngineError, ModelError, RequestError, SettingsError
from tokenmill.evals.generation import sampling_of
from tokenmill.evals.likelihood import Likelihood, Pair, score
from tokenmill.llm import LLM
from tokenmill.text.chat import Message, render_chat

logger = logging.getLogger(__name__)


class Backend(TemplateLM):  # type: ignore[misc]
    """Tokenizes as lm-eval's `hf` model does. `settings` are those of `LLM`."""

    def __init__(
        self,
        pretrained: str,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_size: object = None,  # lm-eval always passes these two; the engine forms its batches
        max_batch_size: object = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if settings.get("skip_tokenizer_init"):
            raise SettingsError("tasks are text: leave out skip_tokenizer_init")
        self.llm = LLM(pretrained, **settings)
        self.info = self.llm._frontend.info
        self.tokenizer = self.llm.tokenizer
        # lm-eval's length leaves out the last token scored, and the engine samples one after that.
        self.max_length = self.info.max_model_len - 2
        self._template_variables = chat_template_kwargs
        self._name = str(pretrained)
        added = self.tokenizer.added_tokens_decoder
        self._special_ids = {added[id_].content: id_ for id_ in added if added[id_].special}

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        for token in (self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return int(token)
        raise ModelError("the task scores whole texts, which needs a tokenizer with a BOS or EOS")

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written them
            first = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = not (first and string.startswith(first))
        assert self.llm._frontend.tokenizer is not None
        return self.llm._frontend.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: Sequence[Message], add_generation_prompt: bool = True
    ) -> str:
        return render_chat(
            self.tokenizer,
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_variables,
        )

    def loglikelihood(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> Any:
        # With None, tqdm draws only on a terminal.
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm or None)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[Likelihood]:
        pairs = []
        cut = 0
        for _, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)
            if room < 1:
                raise RequestError(
                    f"an answer of {len(continuation)} tokens cannot be scored in a context of "
                    f"{self.info.max_model_len} (max_model_len)"
                )
            cut += len(context) > room
            pairs.append(
                Pair(tuple(context[-room:] or [self.prefix_token_id]), tuple(continuation))
            )
        self._report_cut(cut, len(pairs))
        return score(self.llm, pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(score(self.llm, [window for windows in texts for window in windows]))
        return [sum(each.logprob for each in islice(scores, len(windows))) for windows in texts]

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return [Pair(*map(tuple, make_disjoint_window(window))) for window in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        context_size = self.info.max_model_len
        prompts, params = [], []
        cut = 0
        for request in requests:
            context, keywords = request.args
            sampling = sampling_of(keywords, self._special_ids)
            # A limit meant for models that reason at length must not push out the question.
            room = context_size - min(sampling.max_tokens or context_size, context_size // 2)
            tokens = self.tok_encode(context) or [self.prefix_token_id]
            cut += len(tokens) > room
            prompts.append(tokens[-room:])
            params.append(sampling)
        self._report_cut(cut, len(prompts))

        results = self.llm.generate(prompts, params, use_tqdm=not disable_tqdm)
        answers = [result.outputs[0] for result in results]
        reasons = [answer.finish_reason for answer in answers]
        if "error" in reasons:  # scored as wrong, they would pass for the model's own mistakes
            raise EngineError(f"{reasons.count('error')} of {len(reasons)} requests failed")
        if unfinished := reasons.count("length"):
            logger.warning("%d of %d answers ended at the token limit", unfinished, len(reasons))
        # Decoded apart from its prompt, as by `hf`: some tokenizers then drop the leading space.
        return [
            postprocess_generated_text(
                self.tokenizer.decode(answer.token_ids, skip_special_tokens=True),
                stop=list(sampling.stop),
                think_end_token=None,
            )
            for answer, sampling in zip(answers, params, strict=True)
        ]

    def _report_cut(self, cut: int, total: int) -> None:
        if cut:
            logger.warning(
                "%d of %d prompts lost their beginning, to fit in %d tokens (max_model_len)",
                cut,
                total,
                self.info.max_model_len,
            )


register_model("tokenmill")(Backend)
