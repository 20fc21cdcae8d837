"""/tokenize and /detokenize, with vLLM's replies."""

from typing import Any

from tokenmill.engine.prompts import check_token_ids
from tokenmill.server.errors import ApiError
from tokenmill.server.model import ServedModel, check_tokenizable
from tokenmill.server.schemas.tokens import DetokenizeRequest, TokenizeRequest


def tokenize(model: ServedModel, body: TokenizeRequest) -> dict[str, Any]:
    model.check_name(body.model)
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "give either prompt or messages", param="prompt")
    text = model.text.render(body)[0] if body.prompt is None else body.prompt
    check_tokenizable([text])
    add_special_tokens = body.prompt is not None  # a template writes its own
    if "add_special_tokens" in body.model_fields_set:
        add_special_tokens = body.add_special_tokens
    tokenizer = model.text.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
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
