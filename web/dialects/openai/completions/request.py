"""A completion's body, and the jobs that it asks for."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import CompletionView, Echo
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.web.dialects.openai.fields import Choices, OpenAiRequest, unsupported
from tokenspool.web.dialects.openai.jobs import JobFactory, within_size
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import MAX_TOKENS, WHOLE, Text, TokenIds, TopLogprobs
from tokenspool.web.http.services import Services
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import ResponseFormat, format_grammar

MAX_JOBS = 2048
DEFAULT_MAX_TOKENS = 16
Several = Field(min_length=1, max_length=MAX_JOBS)


class CompletionRequest(OpenAiRequest):
    prompt: Text | TokenIds | Annotated[list[Text], Several] | Annotated[list[TokenIds], Several]
    max_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS), WHOLE] | None = Field(
        None, description="Default: 16. With echo it may be 0."
    )
    n: Choices | None = None
    best_of: Choices | None = Field(None, description="Only 1, or the same as n.")
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


def prepare_completion(
    body: dict[str, Any], services: Services, caller: Caller
) -> tuple[str, list[NewJob]]:
    asked = CompletionRequest.read(body)
    if (asked.best_of or 1) not in (1, asked.n):
        raise unsupported("best_of", "Ask for n choices with logprobs.", "best_of other than n")
    if asked.max_tokens == 0 and not asked.echo:
        raise invalid("max_tokens", "max_tokens must be at least 1, unless echo is true.")
    if (count := len(asked.prompts) * (asked.n or 1)) > MAX_JOBS:
        raise invalid(
            "prompt", f"The prompts times n are {count:,} jobs; the limit is {MAX_JOBS:,}."
        )
    factory = JobFactory.of(asked, body, services)
    return factory.model.queue, within_size(_jobs(asked, factory, caller.owner))


def _jobs(asked: CompletionRequest, factory: JobFactory, owner: str) -> Iterator[NewJob]:
    model, grammar = factory.model, format_grammar(asked.response_format, owner)
    is_scored = bool(asked.echo) and asked.logprobs is not None
    more: dict[str, Any] = {
        "logprobs": asked.logprobs,
        "prompt_logprobs": is_scored,
        "grammar": grammar,
    }
    for given in asked.prompts:
        prompt = given
        if isinstance(given, str):
            prompt = model.encode(given, add_special_tokens=asked.add_special_tokens is not False)
        usual = max(1, min(DEFAULT_MAX_TOKENS, model.context_length - len(prompt)))
        # A job has at least one token, so for max_tokens 0 it makes one that is not shown.
        tokens = usual if asked.max_tokens is None else max(asked.max_tokens, 1)
        spec = make_spec(model, prompt, asked.model_copy(update={"max_tokens": tokens}), **more)
        echo: Echo = {}
        if asked.echo:
            is_text = isinstance(given, str)
            echo["echo"] = given if is_text else model.tokenizer.decode(prompt, False)
            echo["first_token"] = TokenBytes(model.tokenizer)(prompt[0]).decode("latin-1")
            echo["only_echo"] = asked.max_tokens == 0
        view: CompletionView = {
            "kind": "completion",
            "logprobs": asked.logprobs is not None,
            "stop": [] if asked.logprobs is None else spec.stop,
            **echo,
            "model": model.name.id,
            "choice": 0,
        }
        yield from factory.jobs(spec, view, asked.n or 1, prompt=given)
