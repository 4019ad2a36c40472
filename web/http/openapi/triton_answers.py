"""The shapes of the answers on Triton's routes."""

from typing import Any, Literal

from tokenspool.web.http.openapi.job_answers import Answer


class TritonRefusal(Answer):
    error: str


class ServerMetadata(Answer):
    name: str
    version: str
    extensions: list[str]


class Tensor(Answer):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Answer):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class ModelConfig(Answer):
    name: str
    backend: str
    max_batch_size: int
    model_transaction_policy: dict[str, bool]
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class IndexEntry(Answer):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]


class Generated(Answer):
    id: str | None = None
    model_name: str
    model_version: str
    text_output: str
    finish_reason: str | None = None
    num_input_tokens: int | None = None
    num_output_tokens: int | None = None
