"""A job as Triton's responses, and a model as its metadata."""

from collections.abc import Generator, Iterable
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.models.catalog import Listing, short_name
from tokenspool.web.dialects.triton.request import GenerateRequest
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.wire import wire_json
from tokenspool.web.relay.cursor import Status, Update
from tokenspool.web.submit.foreground import check_completed

VERSION = "1"
INPUTS = {
    "text_input": "BYTES",
    "stream": "BOOL",
    "sampling_parameters": "BYTES",
    "exclude_input_in_output": "BOOL",
}


class Head(TypedDict):
    id: NotRequired[str | None]
    model_name: str
    model_version: str


class Facts(TypedDict, total=False):
    finish_reason: str | None
    num_input_tokens: int | None
    num_output_tokens: int | None


class GeneratedJson(Head, Facts):
    text_output: str


class TritonRefusalJson(TypedDict):
    error: str


class IndexEntryJson(TypedDict):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]


class TensorJson(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadataJson(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorJson]
    outputs: list[TensorJson]


class ModelConfigJson(TypedDict):
    name: str
    backend: str
    max_batch_size: int
    model_transaction_policy: dict[str, bool]
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


def show_whole(asked: GenerateRequest, name: str, job: Job) -> GeneratedJson:
    text = job.text if asked.exclude_input_in_output else asked.prompt + job.text
    facts = _facts(asked, job.finish_reason, job.prompt_tokens, job.completion_tokens)
    return {**_head(asked, name), "text_output": text, **facts}


def show_stream(
    asked: GenerateRequest, name: str, updates: Iterable[tuple[int, Update]]
) -> Generator[str, None, None]:
    """Yield a job's updates as Triton's frames.

    A keep-alive is a frame with no text, since Triton's clients expect no comments.
    """
    head = f'data: {wire_json(_head(asked, name))[:-1]}, "text_output": '
    is_one_frame, excludes = asked.stream is False, asked.exclude_input_in_output
    held = [asked.prompt] if excludes is False or (is_one_frame and not excludes) else []

    def frame(text: str, facts: str = "") -> str:
        text = "".join(held) + text
        held.clear()
        return f"{head}{wire_json(text)}{facts}}}\n\n"

    for _, update in updates:
        if isinstance(update, Status):
            yield f'{head}""}}\n\n'
        elif isinstance(update, list) and is_one_frame:
            held += [token.text for token in update]
        elif isinstance(update, list):
            yield "".join([frame(token.text) for token in update])
        else:
            try:
                check_completed(update)
            except ApiError as error:
                yield f"data: {wire_json({'error': error.message})}\n\n"
                return
            assert isinstance(update, End)
            counts = update.usage["prompt_tokens"], update.usage["completion_tokens"]
            facts = wire_json(_facts(asked, update.finish_reason, *counts))[1:-1]
            if update.text or facts or is_one_frame:
                yield frame(update.text, facts and f", {facts}")


def show_entry(listing: Listing, is_served: bool) -> IndexEntryJson:
    """Show a model under the last part of its name, since a path has no room for a slash."""
    return {
        "name": short_name(listing.name),
        "version": VERSION,
        "state": "READY" if is_served else "UNAVAILABLE",
    }


def show_model(name: str) -> ModelMetadataJson:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "tokenspool",
        "inputs": [{"name": k, "datatype": v, "shape": [1]} for k, v in INPUTS.items()],
        "outputs": [{"name": "text_output", "datatype": "BYTES", "shape": [-1]}],
    }


def show_config(name: str) -> ModelConfigJson:
    def tensor(tensor_name: str, datatype: str, size: int) -> dict[str, Any]:
        kind = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
        return {"name": tensor_name, "data_type": kind, "dims": [size]}

    return {
        "name": name,
        "backend": "tokenspool",
        # As for Triton's vLLM back end: batching is the engine's, so a request has no batch axis.
        "max_batch_size": 0,
        "model_transaction_policy": {"decoupled": True},
        "input": [tensor(k, v, 1) | {"optional": k != "text_input"} for k, v in INPUTS.items()],
        "output": [tensor("text_output", "BYTES", -1)],
    }


def _head(asked: GenerateRequest, name: str) -> Head:
    head = Head(model_name=name, model_version=VERSION)
    return head if asked.id is None else {"id": asked.id, **head}


def _facts(asked: GenerateRequest, reason: str | None, given: int, made: int) -> Facts:
    known = {"finish_reason": reason, "num_input_tokens": given, "num_output_tokens": made}
    return cast(Facts, {k: v for k, v in known.items() if getattr(asked, f"return_{k}")})
