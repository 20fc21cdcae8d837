"""/tokenize and /detokenize, with vLLM's replies."""

from typing import Any

from tokenmill.engine.prompts import check_token_ids
from tokenmill.engine.visuals.sketch import Draft
from tokenmill.server.errors import ApiError
from tokenmill.server.images import Unopened, once_open
from tokenmill.server.limits import MAX_COUNTED_TOKENS
from tokenmill.server.model import ServedModel, check_tokenizable
from tokenmill.server.responses import encode
from tokenmill.server.schemas.tokens import DetokenizeRequest, TokenizeRequest


def tokenize(model: ServedModel, body: TokenizeRequest) -> bytes | Unopened[bytes]:
    model.check_name(body.model)
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "give either prompt or messages", param="prompt")
    draft = Draft(body.prompt)
    if body.prompt is None:
        draft = model.text.render(body, model.sketcher).draft
    check_tokenizable([draft.text or ""])
    return once_open(draft, lambda: encode(_tokens_of(model, body, draft)))


def _tokens_of(model: ServedModel, body: TokenizeRequest, draft: Draft) -> dict[str, Any]:
    add_special_tokens = body.prompt is not None  # a template writes its own
    if "add_special_tokens" in body.model_fields_set:
        add_special_tokens = body.add_special_tokens
    tokenizer = model.text.tokenizer
    ids = tokenizer.encode(draft.text or "", add_special_tokens=add_special_tokens)
    if draft.attachments:
        bound = model.sketcher.bind(draft, ids)
        limit = f"at most {MAX_COUNTED_TOKENS} are counted"
        sketch = model.sketcher.sketch(bound, most_tokens=MAX_COUNTED_TOKENS, limit=limit)
        ids = sketch.token_ids
    return {
        "count": len(ids),
        "max_model_len": model.max_model_len,
        "tokens": ids,
        "token_strs": tokenizer.hf.convert_ids_to_tokens(ids) if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, body: DetokenizeRequest) -> dict[str, Any]:
    model.check_name(body.model)
    tokenizer = model.text.tokenizer
    check_token_ids(body.tokens, tokenizer.size, "tokens")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}
