"""What a job asks of the engine, with every default already resolved."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Literal, Self, TypedDict, get_args

from tokenspool.tasks.grammars import notes
from tokenspool.tasks.jobs.markup import Markup
from tokenspool.tasks.redis.records import dump_large, load_large, load_record

# What a job makes: tokens, vectors or scores. A model serves one kind, which is its task.
Kind = Literal["generate", "embed", "rerank"]
Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


class Pair(list[int]):
    """The token ids of a query and a document. Those from `split` on are of the second type."""

    def __init__(self, tokens: Iterable[int], split: int):
        super().__init__(tokens)
        self.split = split


class ReasoningBudget(TypedDict):
    tokens: int
    closing: list[int]  # the tokens that are written for the model once it has had so many


@dataclass
class JobSpec:
    """Everything that decides a job's tokens. With its log, it is all that a takeover needs."""

    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    reasoning_budget: ReasoningBudget | None = None
    # How to tell a chat's reasoning from its answer, which `stop` and `reasoning_budget` need.
    markup: Markup = field(default_factory=Markup)
    ignore_eos: bool = False
    # How many alternatives come with each token's log probability. None asks for no probabilities.
    logprobs: int | None = None
    prompt_logprobs: bool = False
    grammar: str | None = None  # in llguidance's form
    images: list[str] = field(default_factory=list)  # the SHA-256 of each, in the prompt's order
    # Jobs share cached prefixes, images and compiled grammars only within one scope.
    cache_scope: str = ""
    # The request had no max_tokens, so the job may start in any context that has room for a token.
    is_open_ended: bool = False
    kind: Kind = "generate"
    # For a job that does not generate: the lengths of the inputs that `prompt` joins.
    input_lengths: list[int] = field(default_factory=list)
    input_splits: list[int] = field(default_factory=list)  # of the pairs that a job reranks

    @classmethod
    def of_inputs(cls, inputs: Sequence[Sequence[int]]) -> Self:
        """Make the spec of a job that embeds these lists of token ids, or scores these pairs."""
        tokens, lengths = list(chain.from_iterable(inputs)), list(map(len, inputs))
        splits = [each.split for each in inputs if isinstance(each, Pair)]
        kind: Kind = "rerank" if splits else "embed"
        return cls(tokens, 0, kind=kind, input_lengths=lengths, input_splits=splits)

    @property
    def inputs(self) -> list[list[int]]:
        lists = [self.prompt[a:b] for a, b in pairwise(accumulate(self.input_lengths, initial=0))]
        return list(map(Pair, lists, self.input_splits)) if self.input_splits else lists

    def without_inputs(self, count: int) -> Self:
        """Leave out so many of the first inputs."""
        return replace(
            self,
            prompt=self.prompt[sum(self.input_lengths[:count]) :],
            input_lengths=self.input_lengths[count:],
            input_splits=self.input_splits[count:],
        )

    @property
    def needs(self) -> list[str]:
        """List the fields that this job uses and that not every worker can honour."""
        used = [name for name, unset in UNSET.items() if getattr(self, name) != unset]
        used += notes.GrammarNotes.of(self.grammar).needs if self.grammar else ()
        return sorted(used + [name for name, exceeds in LIMITS.items() if exceeds(self)])

    @property
    def context_needed(self) -> int:
        if self.kind != "generate":
            return max(self.input_lengths)
        tokens = max(1, self.min_tokens) if self.is_open_ended else self.max_tokens
        return len(self.prompt) + tokens

    def dumps(self) -> str:
        return dump_large(vars(self)).decode()

    @classmethod
    def loads(cls, stored: str) -> Self:
        values = load_large(stored)
        values["logit_bias"] = {int(token): bias for token, bias in values["logit_bias"].items()}
        return load_record(cls, values)


# Every worker honours these. Any other field is an ability that a worker
# must offer, so one that does not know a field is never given a job that uses it.
BASIC_FIELDS = {
    *("prompt", "max_tokens", "min_tokens", "is_open_ended", "stop", "ignore_eos", "cache_scope"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("kind", "input_lengths", "input_splits"),
}
UNSET = {name: value for name, value in vars(JobSpec([], 0)).items() if name not in BASIC_FIELDS}
# A value of a basic field that an outside engine cannot honour is an ability too.
LIMITS: dict[str, Callable[[JobSpec], bool]] = {
    "temperature_above_2": lambda spec: spec.temperature > 2,
    "logit_bias_above_1024_tokens": lambda spec: len(spec.logit_bias) > 1024,
    "presence_penalty": lambda spec: bool(spec.presence_penalty),
    "mixed_penalties": lambda spec: (
        spec.repetition_penalty != 1 and bool(spec.presence_penalty or spec.frequency_penalty)
    ),
}
# What the built-in engine offers with a model that generates.
ABILITIES = tuple(sorted({*UNSET, *LIMITS, *notes.NEEDS} - {"images"}))
# What a worker offers besides, if its model takes images.
IMAGE_ABILITIES = ("images",)
