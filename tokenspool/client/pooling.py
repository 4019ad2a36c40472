"""The calls that embed texts or rerank them, and what their responses mean."""

import base64
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenspool.client.calls import Call, create_call, in_path
from tokenspool.client.data import EmbeddingFields, Ranked, RerankFields
from tokenspool.client.errors import JobFailedError

Inputs = Sequence[str] | Sequence[Sequence[int]]
Documents = Sequence[str | Mapping[str, Any]]
Vectors = list[list[float]]
Ranking = list[Ranked]


class PoolingRequest(NamedTuple):
    path: str
    body: dict[str, Any]
    key: str | None

    def submit_call(self) -> Call:
        return create_call(self.path, self.body | {"background": True}, self.key)

    def get_call(self, job_id: str) -> Call:
        return Call("GET", f"{self.path}/{in_path(job_id)}")

    @property
    def is_kept(self) -> bool:
        return bool(self.key or self.body.get("retention"))


def embedding(inputs: Inputs, fields: EmbeddingFields, key: str | None) -> PoolingRequest:
    listed = [inputs] if isinstance(inputs, str) else list(inputs)
    body = {"input": listed, **fields, "encoding_format": "base64"}
    if listed and not isinstance(listed[0], str):
        body["input_format"] = "token_ids"
    return PoolingRequest("/v1/embeddings", body, key)


def reranking(
    query: str, documents: Documents, fields: RerankFields, key: str | None
) -> PoolingRequest:
    listed = [documents] if isinstance(documents, str) else list(documents)
    return PoolingRequest("/v1/rerank", {"query": query, "documents": listed, **fields}, key)


def completed(answer: dict[str, Any]) -> dict[str, Any]:
    if answer["status"] != "completed":
        error = {"code": "job_cancelled", "message": "The job was cancelled."}
        raise JobFailedError(answer["id"], answer["error"] or error)
    return answer


def read_vectors(answer: dict[str, Any]) -> Vectors:
    return [array("f", base64.b64decode(each["embedding"])).tolist() for each in answer["data"]]


def read_ranking(answer: dict[str, Any]) -> Ranking:
    return [Ranked.load(each) for each in answer["results"]]
