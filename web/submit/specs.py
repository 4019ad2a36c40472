"""From a request's fields and its model to a job's spec, or to the reason why not."""

import secrets
from collections.abc import Iterable
from typing import Any

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.catalog import ModelLoadingError
from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.request.fields import Sampling
from tokenspool.web.http.services.models import ServedModel

DEFAULT_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# The job shows these itself, or they say nothing about its tokens.
NOT_ECHOED = ("stream", "metadata", "max_completion_tokens")
# The field behind each need, and how a request comes to have it.
NEEDS = {
    "grammar": ("response_format", "A response format or a forced tool call"),
    "schema_checks": ("response_format", "A strict schema with keywords that must be loosened"),
    "wide_grammar": ("response_format", "A schema with hundreds of optional properties"),
    "images": ("messages", "An image"),
    "prompt_logprobs": ("echo", "echo with logprobs"),
    "temperature_above_2": ("temperature", "A temperature above 2"),
    "logit_bias_above_1024_tokens": ("logit_bias", "A logit_bias of over 1,024 tokens"),
    "markup": ("stop", "A stop string beside reasoning"),
    "reasoning_budget": ("thinking_token_budget", "A budget for reasoning"),
    "presence_penalty": ("presence_penalty", "A presence_penalty other than 0"),
    "mixed_penalties": (
        "repetition_penalty",
        "A repetition_penalty beside a presence_penalty or a frequency_penalty",
    ),
}


def make_spec(
    model: ServedModel, prompt: list[int], sampling: Sampling, param: str = "prompt", **more: Any
) -> JobSpec:
    """Check a prompt and its sampling fields against the model, and resolve every default.

    `param` is the field that the prompt came from; `more` are further fields of the spec.
    """
    if not prompt:
        raise invalid(param, f"{param}: it has no tokens.")
    check_vocabulary(model, prompt, param)
    bias = {int(token): value for token, value in (sampling.logit_bias or {}).items()}
    check_vocabulary(model, bias, "logit_bias")
    max_tokens = _max_tokens(model, len(prompt), sampling, param)
    if (min_tokens := sampling.min_tokens or 0) > max_tokens:
        raise invalid("min_tokens", f"min_tokens is {min_tokens}, above max_tokens: {max_tokens}.")

    values: dict[str, Any] = DEFAULT_SAMPLING | model.name.defaults
    if sampling.presence_penalty or sampling.frequency_penalty:
        # The request's penalty takes the place of the model's, since not every engine has both.
        values["repetition_penalty"] = 1.0
    values |= {k: v for k in DEFAULT_SAMPLING if (v := getattr(sampling, k)) is not None}
    if not 0 < values["top_k"] < model.identity.vocabulary_size:
        values["top_k"] = 0
    given = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or []
    stops = [stop for stop in given if stop]
    if (budget := more.get("reasoning_budget")) and budget["tokens"] >= max_tokens:
        del more["reasoning_budget"]
    if not (stops or more.get("reasoning_budget")):
        more.pop("markup", None)
    spec = JobSpec(
        prompt=prompt,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        # 48 bits, so that JavaScript can send the seed back unrounded.
        seed=secrets.randbits(48) if sampling.seed is None else sampling.seed,
        presence_penalty=sampling.presence_penalty or 0.0,
        frequency_penalty=sampling.frequency_penalty or 0.0,
        logit_bias=bias,
        stop=stops,
        is_open_ended=max_tokens != sampling.asked_tokens,
        ignore_eos=bool(sampling.ignore_eos),
        **{name: values[name] for name in DEFAULT_SAMPLING},
        **more,
    )
    _check_offers(model, spec)
    return spec


def resolved_fields(spec: JobSpec) -> dict[str, Any]:
    """Return the fields that a default may have decided, which a job shows in its request."""
    return {name: getattr(spec, name) for name in ("max_tokens", "seed", *DEFAULT_SAMPLING)}


def _max_tokens(model: ServedModel, prompt_tokens: int, sampling: Sampling, param: str) -> int:
    asked, room = sampling.asked_tokens, model.context_length
    if sampling.ends_at_context and prompt_tokens + (asked or 0) > room:
        asked = None
    if prompt_tokens + (asked or 1) <= room:
        return asked or room - prompt_tokens
    wanted = (
        f"max_tokens is {asked}: {prompt_tokens + asked} in all" if asked else "needs an answer"
    )
    cause = f"The prompt has {prompt_tokens} tokens and {wanted}."
    raise beyond_context("max_tokens" if prompt_tokens < room else param, room, cause)


def _check_offers(model: ServedModel, spec: JobSpec) -> None:
    """Refuse a job that none of the model's workers could ever claim."""
    if not (model.offers and (needs := set(spec.needs))):
        return
    able = [offer for offer in model.offers if needs <= set(offer.abilities)]
    room = max((offer.context_length for offer in able), default=0)
    if model.is_loading and spec.context_needed > room:
        raise ModelLoadingError(
            f"No worker of {model.name.id} can run this yet, but one is loading. Try again shortly."
        )
    if not able:
        lacking = min((needs - set(offer.abilities) for offer in model.offers), key=len)
        need = min(lacking)
        param, what = NEEDS.get(need, (need, need))
        engines = " and ".join(sorted({offer.engine for offer in model.offers}))
        message = f"{what} is not supported by {model.name.id}, which runs on {engines}."
        raise invalid(param, message, "unsupported_parameter")
    if spec.context_needed > room:
        cause = (
            "That is the most on the workers that support the job's fields, and it needs"
            f" {spec.context_needed}."
        )
        raise beyond_context("max_tokens", room, cause)


def check_vocabulary(model: ServedModel, tokens: Iterable[int], param: str) -> None:
    size = model.identity.vocabulary_size
    if (stray := next((token for token in tokens if not 0 <= token < size), None)) is not None:
        raise invalid(param, f"{param}: token id {str(stray)[:20]} is not from 0 to {size - 1}.")
