"""The calls that embed texts, and what their responses mean."""

import base64
from array import array
from collections.abc import Sequence
from typing import Any

from tokenspool.client.calls import Call, create_call, in_path
from tokenspool.client.data import EmbeddingFields
from tokenspool.client.errors import JobFailedError

Inputs = Sequence[str] | Sequence[Sequence[int]]
Vectors = list[list[float]]


def submit_call(inputs: Inputs, fields: EmbeddingFields, key: str | None) -> Call:
    listed = [inputs] if isinstance(inputs, str) else list(inputs)
    body = {"input": listed, **fields, "encoding_format": "base64", "background": True}
    if listed and not isinstance(listed[0], str):
        body["input_format"] = "token_ids"
    return create_call("/v1/embeddings", body, key)


def get_call(job_id: str) -> Call:
    return Call("GET", f"/v1/embeddings/{in_path(job_id)}")


def read_vectors(answer: dict[str, Any]) -> Vectors:
    if answer["status"] != "completed":
        error = {"code": "job_cancelled", "message": "The job was cancelled."}
        raise JobFailedError(answer["id"], answer["error"] or error)
    return [array("f", base64.b64decode(each["embedding"])).tolist() for each in answer["data"]]
