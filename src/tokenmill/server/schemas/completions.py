"""The body of /v1/completions."""

from typing import Annotated

from pydantic import Field

from tokenmill.config.sampling import MAX_LOGPROBS
from tokenmill.engine.prompts import Prompt, as_prompt_list
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_N, MAX_PROMPTS, MAX_SEQUENCES
from tokenmill.server.schemas.base import Items, TokenId, expecting
from tokenmill.server.schemas.generation import GenerationFields


class CompletionRequest(GenerationFields):
    prompt: Annotated[
        str | Items[TokenId] | Items[str] | Items[Items[TokenId]],
        expecting("a string, a list of token ids from 0 up, or a list of either"),
    ]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    best_of: int | None = Field(None, ge=1, le=MAX_N)
    suffix: str = ""
    add_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        prompts = as_prompt_list(self.prompt)
        if not 1 <= len(prompts) <= MAX_PROMPTS:
            raise ApiError(
                400,
                f"a request takes 1 to {MAX_PROMPTS} prompts, not {len(prompts)}",
                param="prompt",
            )
        if len(prompts) * self.candidates() > MAX_SEQUENCES:
            raise ApiError(400, f"prompts times choices must be at most {MAX_SEQUENCES}", param="n")
        return prompts

    def candidates(self) -> int:
        """How many answers to generate for each prompt."""
        if self.best_of in (None, self.n):
            return self.n
        if self.best_of < self.n:
            raise ApiError(400, "best_of must be at least n", param="best_of")
        if self.stream:
            raise ApiError(400, "a best_of above n cannot be streamed", param="best_of")
        return self.best_of
