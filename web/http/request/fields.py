"""The request fields that dialects share, each with its limit."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
)

from tokenspool.tasks.config.settings import YEAR
from tokenspool.tasks.pacing import pace, paced
from tokenspool.tasks.redis.records import dump_large
from tokenspool.units import parse_seconds

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_METADATA_BYTES = 16_384
MAX_MESSAGES = 20_000
MAX_TOP_LOGPROBS = 20
MAX_TOKENS = 10**9


def _as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if math.isnan(seconds := parse_seconds(value)):
        raise ValueError("Give seconds, or a time such as 90s, 15m, 12h or 30d")
    return seconds


def _as_integers(value: Any) -> Any:
    """Do the same for a list, without a call for each of a million items that need none."""
    pace()
    has_floats = isinstance(value, list) and float in set(map(type, value))
    return list(map(_as_integer, paced(value))) if has_floats else value


def within_bytes(limit: int) -> AfterValidator:
    def check(value: dict[str, Any]) -> dict[str, Any]:
        if (size := len(dump_large(value))) > limit:
            raise ValueError(f"It is {size:,} bytes as JSON, and the limit is {limit:,}")
        return value

    return AfterValidator(check)


# It goes after a field's bounds, so that they still show in the schema.
WHOLE = BeforeValidator(_as_integer)
WITH_UNITS = BeforeValidator(as_seconds, json_schema_input_type=float | str)

Text = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(min_length=1), BeforeValidator(_as_integers)
]
MaxTokens = Annotated[int, Field(ge=1, le=MAX_TOKENS), WHOLE]
TokenCount = Annotated[int, Field(ge=0, le=MAX_TOKENS), WHOLE]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)]
Metadata = Annotated[dict[str, Any], within_bytes(MAX_METADATA_BYTES)]
Timeout = Annotated[float, Field(gt=0, le=YEAR), WITH_UNITS]
Retention = Annotated[float, Field(ge=1, le=10 * YEAR), WITH_UNITS]
LogitBias = dict[
    Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
]


def _failing_fast(schema: Any) -> Any:
    """Make the schema's lists and dicts stop at their first bad item.

    An error for each of a million bad items would take gigabytes, and only one is shown.
    """
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _failing_fast(part)
    return schema


class Strict(BaseModel):
    """No value is turned into another type, except 10.0 into 10."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _failing_fast(handler(source))

    def model_post_init(self, context: Any) -> None:
        """Let streams run between a body's objects, since all of its validation is one call."""
        pace()


class JobOptions(Strict):
    """What any request may say about its jobs, apart from their output."""

    timeout: Timeout | None = Field(
        None, description="Seconds from submit, after which the job fails."
    )
    retention: Retention | None = Field(
        None, description="How long the job is kept after its end: seconds, or a time such as 7d."
    )
    metadata: Metadata | None = None
    webhook_url: str | None = Field(None, description="It gets one event, at each job's end.")


class Sampling(Strict):
    """What is left out takes the model's default."""

    # Whether a max_tokens beyond the context means the rest of it. Otherwise it is refused.
    ends_at_context: ClassVar[bool] = False

    max_tokens: MaxTokens | None = Field(None, description="Default: the rest of the context.")
    max_completion_tokens: MaxTokens | None = Field(None, description="The same as max_tokens.")
    min_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), WHOLE] | None = Field(None, description="0 or -1: all.")
    min_p: Share | None = None
    seed: Seed | None = None
    stop: Stops | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias | None = None
    ignore_eos: bool | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
