"""The free worker with what costs the API work: a tokenizer, a chat template and logprobs."""

from collections.abc import Hashable
from typing import Any

from benchmarks.serving.free_engine import TOKENIZER
from benchmarks.serving.free_worker import FreeSource, main
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.workers.engine.results import Logprobs, Output

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": '
    "{{ call.function.arguments | tojson }}}</tool_call>{% endfor %}{% endfor %}<assistant>"
)
MODEL = Model(Name("chat", TEMPLATE), Identity("1", 200_000, [], TOKENIZER.to_str()))


class ChatSource(FreeSource):
    model, offer = MODEL, Offer(131_072)

    def __init__(self, slots: int):
        super().__init__(slots)
        self._scored: dict[Hashable, tuple[Logprobs, int]] = {}

    def prepare(self, key: Hashable, spec: JobSpec, logged: list[int], *others: Any) -> Any:
        if spec.logprobs is not None:
            row = Logprobs(-0.1234567, [(n, -1.2345678 - n) for n in range(spec.logprobs)])
            self._scored[key] = row, (len(spec.prompt) - 1) * (spec.prompt_logprobs and not logged)
        return super().prepare(key, spec, logged)

    def token_bytes(self, token_id: int) -> bytes:
        return b" w%d" % token_id

    def step(self) -> list[Output]:
        return [self._with_logprobs(output) for output in super().step()]

    def _with_logprobs(self, output: Output) -> Output:
        if output.key not in self._scored:
            return output
        row, prompt_rows = self._scored[output.key]
        self._scored[output.key] = row, 0
        return output._replace(logprobs=row, prompt_logprobs=[row] * prompt_rows or None)


if __name__ == "__main__":
    main(ChatSource)
