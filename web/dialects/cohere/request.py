"""A rerank request's body, and the one job that it asks for."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.jobs.view import RerankView
from tokenspool.tasks.models.catalog import UnknownModelError
from tokenspool.web.dialects.cohere.pairs import tokenize_pairs
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.body import validate
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import WHOLE, JobOptions
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.models import Models, ServedModel
from tokenspool.web.submit.intake import retention_of
from tokenspool.web.submit.pooling import MAX_INPUTS, check_count, collect, excerpts, longest_first

MAX_RANK_FIELDS = 64
# A score is a field of its job's hash, whose name and bookkeeping outweigh its four bytes.
BYTES_PER_SCORE = 64
# What LlamaIndex and LangChain send when their user has chosen no model.
CLIENTS_DEFAULTS = ("rerank-english-v3.0", "jina-reranker-v1-base-en")
# Ignoring one of these, which are vLLM's, would give other scores than those asked for.
REFUSED = {
    "truncate_prompt_tokens": "Set max_tokens_per_doc.",
    "max_tokens_per_query": "Shorten the query.",
    "instruction": "Put it at the start of the query.",
    "use_activation": "The model's files decide on that.",
}
# The job has the documents as tokens, and shows its metadata itself.
NOT_ECHOED = {"documents", "metadata"}

Count = Annotated[int, Field(ge=1), WHOLE]


class RerankRequest(JobOptions):
    """Unknown fields are ignored."""

    query: str = Field(min_length=1)
    documents: list[str | dict[str, Any]] = Field(
        min_length=1, max_length=MAX_INPUTS, description="Texts, or objects that have a text."
    )
    model: str | None = Field(None, description="Needed when several rerankers are served.")
    top_n: Count | None = Field(None, description="How many of the best to return. Default: all.")
    return_documents: bool | None = Field(None, description="Repeat each result's document.")
    rank_fields: list[str] | None = Field(
        None, max_length=MAX_RANK_FIELDS, description="The fields of an object to read."
    )
    max_tokens_per_doc: Count | None = Field(None, description="Cut each document to so many.")
    max_chunks_per_doc: Count | None = Field(None, description="Only 1: no document is split.")
    truncation: Literal["auto", "disabled"] | bool | None = Field(
        None,
        description="auto or true cuts a pair that is too long, and disabled or false refuses it."
        " Default: the model's --truncation, else auto.",
    )
    background: bool | None = Field(None, description="Answer 202 at once, with the job's id.")
    priority: Priority | Annotated[int, Field(ge=0, le=999)] | None = Field(
        None, description="Of Cohere's numbers, 0 is normal and the others are low."
    )


def prepare_rerank(
    body: dict[str, Any], services: Services, caller: Caller
) -> tuple[str, list[NewJob]]:
    if isinstance(given := body.get("documents"), list):
        check_count("documents", given)
    asked = validate(RerankRequest, body)
    _refuse_unsupported(asked, body)
    model = _choose(services.models, asked.model)
    truncation = model.name.truncation if asked.truncation is None else asked.truncation
    texts = [_text_of(*each, asked.rank_fields) for each in enumerate(asked.documents)]
    pairs = tokenize_pairs(
        model,
        model.name.prompts.get("", "") + asked.query,
        texts,
        may_cut=truncation not in ("disabled", False),
        most=asked.max_tokens_per_doc,
    )
    inputs, truncated = collect("documents", pairs)
    spec, places = longest_first(inputs)
    repeated = asked.documents if asked.return_documents else []
    view: RerankView = {
        "kind": "rerank",
        "places": places,
        "top_n": min(asked.top_n or MAX_INPUTS, len(places)),
        "truncated": truncated,
        "excerpts": excerpts(texts),
        "documents": [{"text": each} if isinstance(each, str) else each for each in repeated],
    }
    numbered: Priority = "low" if asked.priority else "normal"
    job = NewJob(
        spec,
        retention_of(asked.retention, services.settings),
        request=asked.model_dump(exclude=NOT_ECHOED, exclude_none=True) | {"inputs": len(places)},
        metadata=asked.metadata or {},
        priority=asked.priority if isinstance(asked.priority, str) else numbered,
        timeout=asked.timeout,
        view=view,
        vector_bytes=len(places) * BYTES_PER_SCORE,
    )
    return model.queue, [job]


def _refuse_unsupported(asked: RerankRequest, body: dict[str, Any]) -> None:
    for name, advice in REFUSED.items():
        if body.get(name) is not None:
            raise invalid(name, f"{name} is not supported. {advice}", "unsupported_parameter")
    if (asked.max_chunks_per_doc or 1) > 1:
        message = "max_chunks_per_doc above 1 is not supported. Send each chunk as a document."
        raise invalid("max_chunks_per_doc", message, "unsupported_parameter")


def _choose(models: Models, name: str | None) -> ServedModel:
    try:
        return models.choose(name, "rerank")
    except UnknownModelError:
        if name not in CLIENTS_DEFAULTS:
            raise
        return models.choose(None, "rerank")


def _text_of(index: int, document: str | dict[str, Any], fields: list[str] | None) -> str:
    """Read an object's text, or else each of `fields` that it has, on a line after its name."""
    if isinstance(document, str):
        return document
    names = dict.fromkeys(fields or ["text"])
    found = {name: document[name] for name in names if document.get(name) is not None}
    if not found:
        param, lacking = f"documents[{index}]", " or ".join(map(quoted, names))
        raise invalid(param, f"{param} has no {lacking}. Name the fields to read in rank_fields.")
    lines = []
    for name, value in found.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(f"{name}: {text}" if len(names) > 1 else text)
    return "\n".join(lines)
