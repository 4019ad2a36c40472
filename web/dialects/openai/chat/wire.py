"""A job's log as a choice of a chat completion."""

from collections.abc import Iterator
from typing import Literal, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import ChatView
from tokenspool.web.chat.message import AssistantMessageJson, MessageReader
from tokenspool.web.dialects.openai.choices import Choice, Log, Whole
from tokenspool.web.dialects.openai.logprobs import LogprobJson, listed
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.wire import wire_text

FinishReason = Literal["stop", "length", "tool_calls"]


class ChatLogprobsJson(TypedDict):
    content: JsonArray[LogprobJson] | list[LogprobJson]
    refusal: None


class ChatChoiceJson(TypedDict):
    index: int
    message: AssistantMessageJson
    logprobs: ChatLogprobsJson | None
    finish_reason: FinishReason


class ChatCompletionJson(Whole[Literal["chat.completion"], ChatChoiceJson]):
    object: Literal["chat.completion"]
    choices: JsonArray[ChatChoiceJson]


class ChatChoice(Choice[ChatView, Literal["chat.completion"], ChatChoiceJson]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, index: int, job_id: str, view: ChatView, store: Store):
        super().__init__(index, job_id, view, store)
        self._reader = MessageReader(job_id, view["reading"])
        self._is_plain = not view["reading"] and not view["logprobs"]

    def open(self, head: str, tail: str) -> None:
        super().open(head, tail)
        self._before, self._after = self.around_text(delta={"content": "\0"})
        # The opening chunk is held until the first token, since clients take it for the first
        # token.
        self._greeting = self.chunk(delta={"role": "assistant", "content": ""})

    def chunks(self, tokens: list[Token]) -> str:
        greeting, self._greeting = self._greeting, ""
        if self._is_plain:
            before, after = self._before, self._after
            return greeting + "".join([before + wire_text(each.text) + after for each in tokens])
        return greeting + "".join(
            self.chunk(delta=self._reader.delta(each), logprobs=self._logprobs(listed([each])))
            for each in tokens
        )

    def last_chunks(self, end: End) -> str:
        delta = self._reader.delta(end)
        held = self.chunk(delta=delta) if delta else ""
        return held + self.chunk(delta={}, finish_reason=self._reason(end))

    def whole(self, log: Log) -> ChatChoiceJson:
        logprobs: JsonArray[LogprobJson] = JsonArray()

        def events() -> Iterator[Token | End]:
            for tokens in log.pages():
                logprobs.extend(listed(tokens))
                yield from tokens
            yield log.end

        return {
            "index": self.index,
            "message": self._reader.whole(events()) | {"refusal": None},
            "logprobs": self._logprobs(logprobs),
            "finish_reason": self._reason(log.end),
        }

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.parser.reasoning_tokens

    def _logprobs(
        self, content: JsonArray[LogprobJson] | list[LogprobJson]
    ) -> ChatLogprobsJson | None:
        return {"content": content, "refusal": None} if self.view["logprobs"] else None

    def _reason(self, end: End) -> FinishReason:
        return cast(FinishReason, self._reader.parser.finish_reason(end.finish_reason))
