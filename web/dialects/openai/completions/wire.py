"""A job's log as a choice of a completion."""

import codecs
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import CompletionView
from tokenspool.tasks.pacing import paced
from tokenspool.web.dialects.openai.choices import TOKENS_PER_PAGE, Choice, Log, Whole
from tokenspool.web.dialects.openai.logprobs import columns, token_name
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.wire import wire_text
from tokenspool.web.submit.foreground import retry_through_outage

FinishReason = Literal["stop", "length"]


class TextLogprobsJson(TypedDict):
    """With echo, the first token has no probability."""

    tokens: JsonArray[str]
    token_logprobs: JsonArray[float | None]
    top_logprobs: JsonArray[dict[str, float] | None]
    text_offset: JsonArray[int]


class TextChoiceJson(TypedDict):
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: TextLogprobsJson | None


class CompletionJson(Whole[Literal["text_completion"], TextChoiceJson]):
    object: Literal["text_completion"]
    choices: JsonArray[TextChoiceJson]


class TextChoice(Choice[CompletionView, Literal["text_completion"], TextChoiceJson]):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = whole_object

    def __init__(self, index: int, job_id: str, view: CompletionView, store: Store):
        super().__init__(index, job_id, view, store)
        self._only_echo = view.get("only_echo", False)
        self._place = _Place(len(view.get("echo", "")), view.get("stop", []))

    def open(self, head: str, tail: str) -> None:
        super().open(head, tail)
        self._before, self._after = self.around_text(text="\0")

    def preamble(self) -> Iterator[str]:
        if "echo" in self.view:
            table = retry_through_outage(self._echo_table)
            yield from self.long_chunk(logprobs=table, finish_reason=None, text=self.view["echo"])

    def chunks(self, tokens: list[Token]) -> str:
        if self._only_echo:
            return ""
        if self.view["logprobs"]:
            return "".join(self.chunk(**self._part([token])) for token in tokens)
        return "".join([self._before + wire_text(t.text) + self._after for t in tokens])

    def last_chunks(self, end: End) -> str:
        text, reason = self._ending(end)
        return self.chunk(text=text, finish_reason=reason)

    def whole(self, log: Log) -> TextChoiceJson:
        texts, table = [self.view.get("echo", "")], self._echo_table()
        for tokens in log.pages():
            if not self._only_echo:
                texts.append((part := self._part(tokens))["text"])
                for name, column in (table or {}).items():
                    column.extend(part["logprobs"][name])
        held, reason = self._ending(log.end)
        return {
            "index": self.index,
            "text": "".join([*texts, held]),
            "finish_reason": reason,
            "logprobs": cast("TextLogprobsJson | None", table),
        }

    def counted(self, usage: dict[str, int]) -> dict[str, int]:
        return super().counted(usage | {"completion_tokens": 0} if self._only_echo else usage)

    def _ending(self, end: End) -> tuple[str, FinishReason]:
        if self._only_echo:
            return "", "length"
        return end.text, cast(FinishReason, end.finish_reason)

    def _part(self, tokens: list[Token]) -> dict[str, Any]:
        text = "".join(token.text for token in tokens)
        if not self.view["logprobs"]:
            return {"text": text, "logprobs": None}
        rows = [token.logprobs for token in tokens if token.logprobs]
        offsets = [self._place.of_next(token) for token in tokens]
        return {"text": text, "logprobs": columns(rows, offsets)}

    def _echo_table(self) -> dict[str, JsonArray[Any]] | None:
        """Begin the table of logprobs, if one is asked for, with those of an echoed prompt."""
        if not self.view["logprobs"]:
            return None
        table = {name: JsonArray[Any]() for name in columns([], [])}
        if "echo" not in self.view:
            return table
        first = self.view["first_token"].encode("latin-1")
        # Nothing comes before the first token, so it has no probability.
        table["tokens"].append(token_name(first))
        table["token_logprobs"].append(None)
        table["top_logprobs"].append(None)
        contents, rows = [first], self.store.prompt_logprobs(self.job_id)
        while some := list(islice(rows, TOKENS_PER_PAGE)):
            contents += [row[0].content for row in some]
            for name, values in columns(some, []).items():
                table[name].extend(values)
        table["text_offset"].extend(_offsets(self.view["echo"], contents))
        return table


class _Place:
    """Follows where each token starts, though the log may give its text with a later token."""

    def __init__(self, start: int, stops: list[str]):
        self._shown, self._stops = start, stops
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_next(self, token: Token) -> int:
        offset = self._shown + len(self._held)
        self._shown += len(token.text)
        own = self._decoder.decode(token.logprobs[0].content) if token.logprobs else ""
        rest = (self._held + own)[len(token.text) :]
        # Only the start of a stop string is held. A special token, or a first space, is dropped.
        guesses = (rest, rest[1:], "" if token.text else self._held)
        self._held = next((g for g in guesses if any(s.startswith(g) for s in self._stops)), "")
        return offset


def _offsets(text: str, contents: list[bytes]) -> list[int]:
    """Find where each token starts in the text.

    A tokenizer may have put a BOS or a space before the text. Those take up none of it.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets, at = [], 0
    for content in paced(contents):
        offsets.append(at)
        piece = decoder.decode(content)
        if not at and not text.startswith(piece):
            piece = piece[1:] if text.startswith(piece[1:]) else ""
        at = min(at + len(piece), len(text))
    return offsets
