"""Log probabilities in OpenAI's two shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import Token, TokenLogprob


class ChanceJson(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class LogprobJson(ChanceJson):
    top_logprobs: list[ChanceJson]


def listed(tokens: Iterable[Token]) -> list[LogprobJson]:
    """Show log probabilities as chat completions and responses do."""
    return [
        {**_entry(token.logprobs[0]), "top_logprobs": [_entry(each) for each in token.logprobs[1:]]}
        for token in tokens
        if token.logprobs
    ]


def columns(rows: Sequence[Sequence[TokenLogprob]], offsets: list[int]) -> dict[str, list[Any]]:
    """Show log probabilities as completions do. The alternatives include the token itself."""
    return {
        "tokens": [token_name(row[0].content) for row in rows],
        "token_logprobs": [row[0].logprob for row in rows],
        "top_logprobs": [_alternatives(row) for row in rows],
        "text_offset": offsets,
    }


def token_name(content: bytes) -> str:
    """Return a token's text. Parts of characters are escaped, so that no two share a key."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def _entry(entry: TokenLogprob) -> ChanceJson:
    name = token_name(entry.content)
    return {"token": name, "logprob": entry.logprob, "bytes": list(entry.content)}


def _alternatives(row: Sequence[TokenLogprob]) -> dict[str, float]:
    found: dict[str, float] = {}
    for entry in (*row[1:], row[0]):
        found.setdefault(token_name(entry.content), entry.logprob)
    return found
