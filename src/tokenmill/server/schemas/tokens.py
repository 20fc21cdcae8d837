"""The bodies of /tokenize and /detokenize."""

from pydantic import Field

from tokenmill.server.schemas.base import Body, Items, TokenId
from tokenmill.server.schemas.chat import Conversation, Message


class TokenizeRequest(Conversation):
    """Takes a `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = Field([])
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[TokenId]
