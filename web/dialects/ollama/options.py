"""A request's `options`, and the sampling that they stand for."""

from typing import Annotated

from pydantic import Field

from tokenspool.web.dialects.openai.fields import unsupported
from tokenspool.web.http.request.fields import (
    WHOLE,
    Penalty,
    RepetitionPenalty,
    Sampling,
    Seed,
    Share,
    Stops,
    Strict,
    Temperature,
)

Whole = Annotated[int, WHOLE]
# The samplers that no engine here has, each with the value that turns it off.
ABSENT_SAMPLERS = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}
# The values of `repeat_last_n` that are accepted, though penalties count every token here: no
# penalties, the whole context, and Ollama's default.
NO_PENALTIES, WHOLE_CONTEXT, USUAL_WINDOW = 0, -1, 64
RANDOM_SEED = -1


class OllamaSampling(Sampling):
    ends_at_context = True


class Options(Strict):
    """What is left out takes the model's default, and not Ollama's."""

    num_predict: Whole | None = Field(None, description="0 or less: the rest of the context.")
    num_ctx: Whole | None = Field(None, description="The length that truncation fits a chat to.")
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Whole | None = Field(None, description="0 or less: all.")
    min_p: Share | None = None
    seed: Seed | None = None
    stop: Stops | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Whole | None = Field(None, description="0 turns the penalties off.")
    mirostat: Whole | None = Field(None, description="Only 0.")
    tfs_z: float | None = Field(None, description="Only 1.")
    typical_p: float | None = Field(None, description="Only 1.")

    @property
    def answer_tokens(self) -> int | None:
        return max(self.num_predict or 0, 0) or None

    @property
    def window(self) -> int | None:
        return max(self.num_ctx or 0, 0) or None

    @property
    def widens_penalty(self) -> bool:
        """Tell whether a penalty that is asked for counts more tokens here than in Ollama."""
        penalties = self.presence_penalty, self.frequency_penalty, (self.repeat_penalty or 1) != 1
        return any(penalties) and self.repeat_last_n not in (NO_PENALTIES, WHOLE_CONTEXT)

    def sampling(self) -> Sampling:
        for name, off in ABSENT_SAMPLERS.items():
            if getattr(self, name) not in (None, off):
                what = f"options.{name} other than {off}"
                raise unsupported(f"options.{name}", "Use top_k, top_p or min_p.", what)
        if self.widens_penalty and self.repeat_last_n not in (None, USUAL_WINDOW):
            advice = "Penalties count every token here. Leave it out, or send -1."
            what = f"options.repeat_last_n of {self.repeat_last_n}"
            raise unsupported("options.repeat_last_n", advice, what)
        values = self.model_dump(include=set(Sampling.model_fields))
        values["repetition_penalty"] = self.repeat_penalty
        values["seed"] = None if self.seed == RANDOM_SEED else self.seed
        values["max_tokens"] = self.answer_tokens
        if self.repeat_last_n == NO_PENALTIES:
            values |= {"repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0}
        return OllamaSampling.model_construct(**values)
