"""Turning tokens into text as they come, so that nothing sent ever has to be taken back."""

import bisect
import json
import threading
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

INCOMPLETE = "\ufffd"
# A character is at most four tokens. A longer wait is a run of bytes that are no text.
MAX_OPEN_TOKENS = 16
DIGITS = "0123456789"
GRAMMAR_END = "<|tokenspool:end of grammar|>"


class Vocabulary:
    """Decodes tokens as they read in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer, size: int | None = None):
        """Wrap a tokenizer. `size` is the model's, which is often padded beyond its own."""
        self._tokenizer = tokenizer
        self.size: int = size or tokenizer.get_vocab_size()
        self._for_grammars: LLTokenizer | None = None
        self.digit_tokens: list[int] = []  # Those that start with one, once `for_grammars` has run.
        self._building = threading.Lock()
        # SentencePiece drops a space at the start of a text, so every decode follows a plain token.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_size = len(tokenizer.decode(self._anchor))
        self._pieces: dict[int, str] = {}
        self.whole_pieces: dict[int, str] = {}  # those so far that end in a whole character

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(self._anchor + tokens, skip_special_tokens=True)
        return text[self._anchor_size :]

    def piece(self, token: int) -> str:
        """Decode one token. Most tokens are read alone, so the answer is kept."""
        if (text := self._pieces.get(token)) is None:
            text = self._pieces[token] = self.decode([token])
            if not text.endswith(INCOMPLETE):
                self.whole_pieces[token] = text
        return text

    def special_tokens(self) -> list[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return [token for token, each in added.items() if each.special and token < self.size]

    def for_grammars(self) -> LLTokenizer:
        """Return llguidance's view of the tokens, built on first use.

        It insists on an EOS token, but a model may have none, or one that a grammar names. So it
        gets a new one, which stands for "the output may end here" and is never sampled.
        """
        with self._building:
            if self._for_grammars is None:
                names = self._tokenizer.get_vocab()
                starts = (*DIGITS, *(f"<0x3{digit}>" for digit in DIGITS))
                self.digit_tokens = [names[name] for name in names if name.startswith(starts)]
                end = max(names.values()) + 1
                del names  # With a large vocabulary, what follows is a worker's peak of memory.
                described = self._described_with_end(end)
                self._for_grammars = LLTokenizer(described, max(self.size, end + 1), end)
            return self._for_grammars

    def _described_with_end(self, end: int) -> str:
        described = json.loads(self._tokenizer.to_str())
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = {"id": end, "content": GRAMMAR_END, "special": True, **flags}
        described["added_tokens"].append(added)
        described["truncation"] = described["padding"] = None
        return json.dumps(described)


class Detokenizer:
    """Gives each character once it is whole.

    It decodes afresh from the last whole character, so it has no state that an odd run of tokens
    can break, and its cost does not grow with the text.
    """

    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        self._open: list[int] = []
        self._given = 0
        self.unfinished = ""

    def push(self, token: int) -> str:
        """Add a token, and return the characters that it completes."""
        if not self._open and not (piece := self._vocabulary.piece(token)).endswith(INCOMPLETE):
            return piece
        self._open.append(token)
        text = self._vocabulary.decode(self._open)
        whole = len(text.rstrip(INCOMPLETE))
        if whole == len(text):
            self._open.clear()
            closed = whole
        else:
            closed = self._close_old_bytes(text)
        end = max(whole, closed, self._given)
        new, self.unfinished = text[self._given : end], text[end:]
        self._given = end - closed
        return new

    def _close_old_bytes(self, text: str) -> int:
        """Forget all but the last few tokens if no text changes. Return the forgotten length."""
        if len(self._open) > MAX_OPEN_TOKENS:
            for keep in range(4, 8):
                head = self._vocabulary.decode(self._open[:-keep])
                if head + self._vocabulary.decode(self._open[-keep:]) == text:
                    del self._open[:-keep]
                    return len(head)
        return 0


class StopStrings:
    """Holds back text that may be the start of a stop string.

    A character is looked at when it comes and when it is let go, however long it is held.
    """

    def __init__(self, stops: Sequence[str]):
        self._stops = tuple(sorted(stop for stop in stops if stop))
        self._firsts = {stop[0] for stop in self._stops}
        self._lasts = {stop[-1] for stop in self._stops}
        self.held = ""
        self.found = False

    def push(self, new: str) -> str:
        """Add text, and return the part that is now certain to precede any stop string."""
        if not self.held and self._firsts.isdisjoint(new):
            return new
        text, stops = self.held + new, self._stops
        for end, character in enumerate(new, len(self.held) + 1):
            if character in self._lasts and text.endswith(stops, 0, end):
                self.found, self.held = True, ""
                return text[: min(start for stop in stops if (start := text.find(stop)) >= 0)]
        safe = 0
        while safe < len(text) and not (text[safe] in self._firsts and self._begins(text[safe:])):
            safe += 1
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """Return what is held, since the text that it may have begun a stop string in has ended."""
        held, self.held = self.held, ""
        return held

    def _begins(self, text: str) -> bool:
        """Tell whether a stop string starts with `text`."""
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
