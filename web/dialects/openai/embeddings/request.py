"""An embeddings request's body, and the one job that it asks for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.vectors import BYTES_PER_NUMBER
from tokenspool.tasks.jobs.view import EmbeddingView
from tokenspool.web.dialects.openai.embeddings.inputs import tokenize
from tokenspool.web.dialects.openai.fields import PriorityOrZero, unsupported
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.body import validate
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import WHOLE, JobOptions, TokenIds
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.intake import retention_of
from tokenspool.web.submit.pooling import MAX_INPUTS, check_count, excerpts, longest_first

Several = Field(min_length=1, max_length=MAX_INPUTS)
# Ignoring one of these, which are vLLM's, would give other vectors than those asked for.
REFUSED = {
    "truncate_prompt_tokens": 'Set truncation to "auto".',
    "messages": "Send input.",
    "embed_dtype": "Vectors are float32.",
    "endianness": "Vectors are little-endian.",
}
# Steps that vLLM lets a request turn off. Here they always happen, so turning one off is refused.
ALWAYS_DONE = {
    "add_special_tokens": 'Send token ids, with input_format "token_ids", to have none added.',
    **dict.fromkeys(("normalize", "use_activation"), "The model's files decide on that."),
}
# The job has the inputs as tokens, and shows its metadata itself.
NOT_ECHOED = {"input", "metadata"}


class EmbeddingRequest(JobOptions):
    """Unknown fields are ignored."""

    input: str | TokenIds | Annotated[list[str], Several] | Annotated[list[TokenIds], Several] = (
        Field(description="Texts, or token ids if input_format says so.")
    )
    input_format: Literal["text", "token_ids"] = Field(
        "text", description="token_ids are this model's own, and nothing is added to them."
    )
    model: str | None = Field(None, description="Needed when several embedding models are served.")
    dimensions: Annotated[int, Field(ge=1), WHOLE] | None = Field(
        None,
        description="Keep each vector's first numbers, and scale them to a length of 1. Only for a"
        " model that was trained for that (Matryoshka).",
    )
    encoding_format: Literal["float", "base64"] = "float"
    truncation: Literal["auto", "disabled"] | None = Field(
        None,
        description="auto cuts an input that is too long, and disabled refuses it. Default: the"
        " model's --truncation, else disabled.",
    )
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")
    background: bool | None = Field(None, description="Answer 202 at once, with the job's id.")
    priority: PriorityOrZero = None

    @property
    def inputs(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)


def prepare_embedding(
    body: dict[str, Any], services: Services, caller: Caller
) -> tuple[str, list[NewJob]]:
    for name, advice in REFUSED.items():
        if body.get(name) not in (None, "float32", "little", "native"):
            raise unsupported(name, advice)
    for name, advice in ALWAYS_DONE.items():
        if body.get(name) is False:
            raise unsupported(name, advice, f"{name}: false")
    # Validation would only say that a text is no token id.
    given = body.get("input")
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        check_count("input", given)
    asked = validate(EmbeddingRequest, body)
    _check_format(asked)
    model = services.models.choose(asked.model, "embed")
    size = model.identity.dimensions
    _check_dimensions(asked.dimensions or size, model)
    may_cut = (asked.truncation or model.name.truncation) == "auto"
    inputs, truncated = tokenize(model, _with_prompt(asked, model), may_cut)
    spec, places = longest_first(inputs)
    view: EmbeddingView = {
        "kind": "embedding",
        "places": places,
        "stored_dimensions": size,
        "dimensions": asked.dimensions or size,
        "encoding_format": asked.encoding_format,
        "truncated": truncated,
        "excerpts": excerpts([asked.input] if isinstance(asked.input, str) else asked.input),
    }
    job = NewJob(
        spec,
        retention_of(asked.retention, services.settings),
        request=asked.model_dump(exclude=NOT_ECHOED, exclude_none=True) | {"inputs": len(inputs)},
        metadata=asked.metadata or {},
        priority=asked.priority if isinstance(asked.priority, str) else "normal",
        timeout=asked.timeout,
        view=view,
        vector_bytes=len(inputs) * size * BYTES_PER_NUMBER,
    )
    return model.queue, [job]


def _check_format(asked: EmbeddingRequest) -> None:
    """Accept token ids only with `input_format`, since another tokenizer's ids look the same."""
    is_text = isinstance(asked.inputs[0], str)
    if asked.input_format == "text" and not is_text:
        raise invalid(
            "input",
            "input has token ids, and those of another tokenizer would give meaningless vectors."
            " Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If"
            ' the ids are this model\'s own, add "input_format": "token_ids".',
        )
    if asked.input_format == "token_ids" and is_text:
        message = 'input_format is "token_ids", and input has text. Leave input_format out.'
        raise invalid("input_format", message)


def _check_dimensions(asked: int, model: ServedModel) -> None:
    size, name, trained = model.identity.dimensions, model.name.id, model.name.matryoshka
    if asked > size:
        raise invalid("dimensions", f"dimensions is {quoted(asked)}, and {name} has {size}.")
    if asked == size or trained is True or asked in (trained or ()):
        return
    if trained:
        lengths = ", ".join(map(str, trained))
        raise invalid("dimensions", f"dimensions is {asked}, and {name} was trained for {lengths}.")
    raise invalid(
        "dimensions",
        f"dimensions is {asked}, and nothing says that {name} was trained to have its {size} cut."
        " Leave dimensions out. If it was (Matryoshka), start its worker with --matryoshka.",
    )


def _with_prompt(asked: EmbeddingRequest, model: ServedModel) -> list[Any]:
    """Put the named prompt, or else the model's default one, before each text."""
    inputs, prompts, name = asked.inputs, model.name.prompts, asked.prompt_name or ""
    if name and name not in prompts:
        known = f"It has: {', '.join(filter(None, prompts))}." if prompts else "It has none."
        raise invalid("prompt_name", f"{model.name.id} has no prompt {quoted(name)}. {known}")
    if isinstance(inputs[0], str):
        return [prompts.get(name, "") + text for text in inputs]
    if name:
        raise invalid("prompt_name", "prompt_name goes with texts, not with token ids.")
    return inputs
