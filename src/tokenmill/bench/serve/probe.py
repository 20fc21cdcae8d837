"""Find out what a server accepts, with requests for one token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.bench.serve.client import UNREACHABLE, Client
from tokenmill.bench.serve.stream import Failure, Reply
from tokenmill.bench.workload import Request, with_other_images
from tokenmill.errors import SettingsError

# A server does not tell its vocabulary. Real models have the first at least, and toys the second.
VOCAB_SIZES = (32_000, 256)

_BAD_REQUEST = (400, 422, 500)  # some servers trip over what they do not expect
_TOO_LARGE = 413
_WRONG_PLACE = (*range(300, 400), 401, 403, 404, 405)


async def choose_vocab_size(
    client: Client, fields: Mapping[str, Any], candidates: tuple[int | None, ...]
) -> int | None:
    """The first of `candidates` whose ids the server takes. None stands for text."""
    for vocab_size in candidates:
        if not (refusal := await _refusal(client, fields, vocab_size)):
            return vocab_size
    raise SettingsError(f"{client.target.url} refuses the requests: {refusal}")


async def takes_cache_salt(
    client: Client, fields: Mapping[str, Any], vocab_size: int | None
) -> bool:
    return not await _refusal(client, {**fields, "cache_salt": "probe"}, vocab_size)


async def count_image_tokens(client: Client, fields: Mapping[str, Any], like: Request) -> int:
    """What images like this request's add to a prompt. 0 if the server does not say."""
    text = Request("Hello", 1, "a probe")
    [illustrated] = with_other_images([replace(text, images=like.images, videos=like.videos)])
    outcome = await _send(client, fields, illustrated)
    if isinstance(outcome, Failure) and outcome.status in (*_BAD_REQUEST, _TOO_LARGE):
        raise SettingsError(f"{client.target.url} refuses the images: {outcome}")
    plain = await _send(client, fields, text)
    if isinstance(outcome, Reply) and isinstance(plain, Reply):
        return outcome.measurement.input_len - plain.measurement.input_len
    return 0


async def _send(client: Client, fields: Mapping[str, Any], request: Request) -> Reply | Failure:
    return await client.send(request, client.target.body(request, fields))


async def _refusal(
    client: Client, fields: Mapping[str, Any], vocab_size: int | None
) -> Failure | None:
    """A busy or flaky server has refused nothing: the runs will count such failures."""
    request = Request([vocab_size - 1] if vocab_size else "Hello", 1, "a probe")
    outcome = await _send(client, fields, request)
    if not isinstance(outcome, Failure):
        return None
    if outcome.cause == UNREACHABLE or outcome.status in _WRONG_PLACE:
        raise SettingsError(f"{client.target.url}: {outcome}")
    return outcome if outcome.status in _BAD_REQUEST else None
