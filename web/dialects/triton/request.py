"""A generate request, in the spellings of Triton's vLLM and TensorRT-LLM back ends, and its job."""

import json
import re
from typing import Annotated, Any

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import TritonView
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.body import parse_object, validate
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.request.fields import Sampling, Stops, Strict, Text
from tokenspool.web.http.request.refusals import refuse_unhonoured
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec, resolved_fields
from tokenspool.web.submit.structured import ResponseFormat, format_grammar

SCALAR_TEXT = re.compile(r"true|false|-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?(e-?[0-9]{1,2})?")
OTHER_NAMES = {
    "stop_words": "stop",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "max_new_tokens": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
}

One = Annotated[int, Field(ge=1, le=1)]


class Parameters(Sampling):
    """Unknown ones are ignored, but for those that would change the answer."""

    stop_words: Stops | None = None
    end_id: int | None = Field(None, description="Only one of the model's own end tokens.")
    exclude_input_in_output: bool | None = Field(
        None, description="Default: false for generate, true for generate_stream."
    )
    stream: bool | None = Field(None, description="False: generate_stream sends one frame.")
    response_format: ResponseFormat | None = None
    return_finish_reason: bool | None = None
    return_num_input_tokens: bool | None = None
    return_num_output_tokens: bool | None = None
    n: One | None = None
    beam_width: One | None = None
    num_return_sequences: One | None = None


class Input(Strict):
    id: Annotated[str, Field(max_length=1024)] | None = None
    text_input: Text | Annotated[list[Text], Field(min_length=1, max_length=1)]


class GenerateRequest(Parameters, Input):
    """A parameter may stand at the top level, or in one of the two objects."""

    parameters: Parameters | None = None
    sampling_parameters: Parameters | str | None = Field(None, description="Also as JSON text.")

    @property
    def prompt(self) -> str:
        return self.text_input if isinstance(self.text_input, str) else self.text_input[0]


SCALARS = Parameters.model_fields.keys() - {"stop", "stop_words", "logit_bias", "response_format"}


def read_request(body: dict[str, Any]) -> GenerateRequest:
    """Validate a body, with every parameter moved to the top level under our name for it."""
    flat: dict[str, Any] = {}
    for source in (_inner(body, "parameters"), _inner(body, "sampling_parameters"), body):
        flat |= {OTHER_NAMES.get(k, k): v for k, v in source.items() if v is not None}
    flat |= {name: _scalar(flat[name]) for name in SCALARS & flat.keys()}
    refuse_unhonoured({k: _scalar(v) for k, v in flat.items()}, GenerateRequest.model_fields)
    return validate(GenerateRequest, flat | {"parameters": None, "sampling_parameters": None})


def make_job(asked: GenerateRequest, model: ServedModel, retention: float) -> NewJob:
    if asked.end_id not in (None, *(eos_ids := model.identity.eos_ids)):
        message = f"end_id is {asked.end_id}, and the model ends at {eos_ids}. Use stop instead."
        raise invalid("end_id", message, "unsupported_parameter")
    prompt = model.encode(asked.prompt, "text_input")
    grammar = format_grammar(asked.response_format, caller().owner)
    spec = make_spec(model, prompt, asked, "text_input", grammar=grammar)
    echo = asked.model_dump(exclude_none=True, by_alias=True, exclude={"text_input"})
    request = {"prompt": asked.prompt, **echo} | resolved_fields(spec)
    return NewJob(spec, retention, request, view=TritonView(kind="triton"))


def _scalar(value: Any) -> Any:
    """Unwrap a number or a flag that came as text or as a tensor of one, as Triton allows."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and SCALAR_TEXT.fullmatch(value.lower()):
        return json.loads(value.lower())
    return value


def _inner(body: dict[str, Any], name: str) -> dict[str, Any]:
    value = body.get(name)
    if isinstance(value, str) and name == "sampling_parameters":
        try:
            return parse_object(value)
        except ApiError as error:
            raise invalid(name, f"{name}: {error.message.replace('The body', 'it')}") from None
    if value is not None and not isinstance(value, dict):
        raise invalid(name, f"{name} must be a JSON object.")
    return value or {}
