"""The /tokenize and /detokenize routes, as vLLM has them."""

from typing import Annotated

import gevent
from flask import Blueprint
from pydantic import Field
from typing_extensions import TypedDict

from tokenspool.web.chat.request import ChatFields, ChatMessage
from tokenspool.web.dialects.openai.fields import unsupported
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import MAX_MESSAGES, WHOLE, Strict
from tokenspool.web.http.services import services
from tokenspool.web.submit.specs import check_vocabulary

routes = Blueprint("tokens", __name__)

MAX_DETOKENIZED = 2**18


class TokenizeRequest(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = (
        None
    )
    add_special_tokens: bool | None = Field(None, description="Default: only for a prompt.")
    return_token_strs: bool | None = None


class DetokenizeRequest(Strict):
    model: str | None = None
    tokens: Annotated[list[Annotated[int, Field(ge=0), WHOLE]], Field(max_length=MAX_DETOKENIZED)]


class TokenizedJson(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizedJson(TypedDict):
    prompt: str


@routes.post("/tokenize")
@takes(TokenizeRequest)
def tokenize() -> TokenizedJson:
    """Turn a prompt or a chat into token ids."""
    body = read_body()
    asked = validate(TokenizeRequest, body)
    if (asked.prompt is None) == (asked.messages is None):
        raise invalid("prompt", "Send one of prompt and messages.")
    if body.get("chat_template"):
        raise unsupported("chat_template", "The model's own template is used.")
    if asked.messages and asked.add_special_tokens:
        raise unsupported("add_special_tokens", "In a chat, the template adds them.")
    model = services().models.choose_any(asked.model)
    if asked.messages:
        tokens = asked.plan(model, caller().owner, asked.messages).prompt
    else:
        adds = asked.add_special_tokens is not False
        tokens = model.encode(asked.prompt or "", add_special_tokens=adds)
    names = None
    if asked.return_token_strs:
        known = {token: model.tokenizer.id_to_token(token) for token in set(tokens)}
        names = [known[token] for token in tokens]
    return TokenizedJson(
        count=len(tokens), max_model_len=model.context_length, tokens=tokens, token_strs=names
    )


@routes.post("/detokenize")
@takes(DetokenizeRequest)
def detokenize() -> DetokenizedJson:
    """Turn token ids into text."""
    asked = validate(DetokenizeRequest, read_body())
    model = services().models.choose_any(asked.model)
    check_vocabulary(model, asked.tokens, "tokens")
    # Only the batch form lets go of the interpreter's lock.
    decode = model.tokenizer.decode_batch
    return {"prompt": gevent.get_hub().threadpool.apply(decode, ([asked.tokens], False))[0]}
