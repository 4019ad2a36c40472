"""A job's view: what its dialect needs to show it again. The store does not look inside.

Views are stored as JSON, so changing one takes a conversion of the store.
"""

from typing import Any, Literal, NotRequired, TypedDict, TypeGuard

# By function and argument, the JSON types of each argument that may be a string.
ArgumentTypes = dict[str, dict[str, list[str]]]


class ThinkingSyntax(TypedDict, total=False):
    open: str  # a pattern, as in every `open`, `next` and `close` here
    close: str
    is_open: bool  # by the prompt
    is_continued: bool  # the prompt has the start of its text too
    repeats: bool  # it may come anywhere in the turn, and not only first


class ArgumentSyntax(TypedDict):
    open: str  # it captures the `key`
    close: str
    is_string: bool
    is_padded: bool  # with a newline on each side of the value


class CallSyntax(TypedDict, total=False):
    open: str  # it may capture the `name`. If empty, an answer that is only JSON is a call.
    body: Literal["object", "json", "tags", "whole"]  # each has a reader in web/chat/turn/calls.py
    arguments: list[ArgumentSyntax]  # for tags
    decoder: dict[str, Any]  # for a whole body
    next: str  # from one call's body to the next one's
    close: list[str]  # after the last body, the first of these that is there


class ParserSettings(TypedDict, total=False):
    """How to find reasoning and tool calls in a job's text. Empty when it is all answer."""

    thinking: ThinkingSyntax
    calls: CallSyntax
    ignored: str  # a pattern for markup that is no part of the answer
    lead: str  # the end of the prompt, with which the first markup begins
    names: list[str]  # of the functions on offer
    custom: list[str]  # those of them whose input is free text
    types: ArgumentTypes
    marks: dict[str, str]  # by token id, the tags that are special tokens and so have no text


class TurnView(TypedDict):
    """A job that is an assistant's turn in a chat. On /v1/jobs it needs nothing more."""

    reading: ParserSettings
    dropped_turns: NotRequired[int]
    left_out: NotRequired[list[str]]  # the types of the tools that the model is not offered
    loosened: NotRequired[list[str]]  # the formats of custom tools, which no grammar enforces
    only_prompt: NotRequired[bool]  # it fills the prefix cache, and its one token is not shown


class PlainView(TypedDict):
    """A job of /v1/jobs that has a prompt."""


class TritonView(TypedDict):
    kind: Literal["triton"]


class ChoiceView(TypedDict):
    """What OpenAI's routes share."""

    model: str
    choice: int  # among the jobs of one prompt


class ChatView(ChoiceView, TurnView):
    kind: Literal["chat"]
    other_choices: NotRequired[list[str]]  # for the first of several: their jobs
    logprobs: bool


class Echo(TypedDict, total=False):
    """A completion that repeats its prompt has all of these, and any other has none."""

    echo: str  # the prompt's text
    first_token: str  # the bytes of the prompt's first token, as Latin-1
    only_echo: bool  # max_tokens was 0, so the job's one token is not shown


class CompletionView(ChoiceView, Echo):
    kind: Literal["completion"]
    logprobs: bool
    stop: NotRequired[list[str]]  # with logprobs, to tell which text is being held back


class ResponseView(ChoiceView, TurnView):
    kind: Literal["response"]
    # The whole conversation before this response. One that follows another has a link instead.
    items: NotRequired[list[dict[str, Any]]]
    shown: dict[str, Any]  # the response's fields that repeat its request


class MessageView(ChoiceView, TurnView):
    """A job of Anthropic's /v1/messages."""

    kind: Literal["message"]
    shows_thinking: bool


class EmbeddingView(TypedDict):
    kind: Literal["embedding"]
    places: list[int]  # of each input's vector, since the spec has the longest input first
    stored_dimensions: int
    dimensions: int
    encoding_format: Literal["float", "base64"]
    truncated: int  # inputs
    excerpts: NotRequired[list[str]]  # of the first inputs, by which a person can tell the job


class RerankView(TypedDict):
    kind: Literal["rerank"]
    places: list[int]  # of each document's score, as in an EmbeddingView
    top_n: int
    truncated: int  # documents
    excerpts: NotRequired[list[str]]  # of the first documents
    documents: list[dict[str, Any]]  # if the answer repeats them


class LineView(TypedDict, total=False):
    """What a batch adds to the view of a line's jobs."""

    batch_id: str
    headers: dict[str, str]  # those that the route would have answered with


OpenAiView = ChatView | CompletionView | ResponseView | MessageView
View = PlainView | TurnView | TritonView | OpenAiView | EmbeddingView | RerankView


def is_turn(view: View) -> TypeGuard[TurnView]:
    return "reading" in view


def is_response(view: View) -> TypeGuard[ResponseView]:
    return view.get("kind") == "response"


def is_embedding(view: View) -> TypeGuard[EmbeddingView]:
    return view.get("kind") == "embedding"


def is_rerank(view: View) -> TypeGuard[RerankView]:
    return view.get("kind") == "rerank"


def as_response(view: View) -> ResponseView:
    if not is_response(view):
        raise TypeError(f"The job's view is of the kind {view.get('kind')}, not response.")
    return view
