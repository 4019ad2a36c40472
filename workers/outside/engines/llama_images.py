"""Images for llama-server: its projector's file, and the text that a prompt with images must be."""

import codecs
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.workers.checkpoints.gguf.files import ON_THE_HUB
from tokenspool.workers.checkpoints.gguf.header import read_metadata
from tokenspool.workers.outside.engines.split_characters import is_text

# Builds that do not tell their marker have this one.
USUAL_MARKER = "<__media__>"
NAMES_PROJECTOR = re.compile(r"(-mmu?|--mmproj(-url)?)(=|$)")
NOT_OF_A_NAME = re.compile(r"mmproj|model|gguf|b?f(p?16|32)|q\d_\w+|[-_. ]")


class PromptText:
    """Spells tokens so that llama-server's tokenizer makes the same control tokens, and no more."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        bytes_of: Callable[[int], bytes],
        placeholder: int,
        bos: list[int],
    ):
        """`bos` is what the server puts before any text."""
        self._bytes_of, self.placeholder, self._bos = bytes_of, placeholder, bos
        added = tokenizer.get_added_tokens_decoder()
        self._added = {n: t.content for n, t in added.items() if len(t.content.strip()) > 1}
        spellings = "|".join(map(re.escape, [*self._added.values(), USUAL_MARKER]))
        self._spelled = re.compile(f"(?=(?:{spellings}))(.)", re.DOTALL)

    def of(self, prompt: list[int], generated: list[int], marker: str) -> str:
        if prompt[: len(self._bos)] == self._bos:
            prompt = prompt[len(self._bos) :]
        tokens = [-1 if each == self.placeholder else each for each in prompt] + generated
        controls, pieces = self._added | {-1: marker}, list[str]()
        for is_control, run in groupby(tokens, controls.__contains__):
            if is_control:
                pieces += map(controls.__getitem__, run)
            else:  # A space of no width keeps text that spells a control token from becoming one.
                pieces.append(self._spelled.sub("\\1\u200b", self._decoded(list(run))[0]))
        return "".join(pieces)

    def unfinished(self, generated: list[int]) -> bytes:
        """Return the start of a character that the tokens end with, which no text can hold."""
        return self._decoded(generated[-4:])[1]

    def _decoded(self, tokens: list[int]) -> tuple[str, bytes]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return decoder.decode(b"".join(map(self._bytes_of, tokens))), decoder.getstate()[0]


def grammar_of_one_character(start: bytes) -> str | None:
    """Write the GBNF of any one character whose bytes begin so, if there is such a one."""
    more = (2 if start[0] < 0xE0 else 3 if start[0] < 0xF0 else 4) - len(start) - 1
    ends = (start + bytes([b, *[fill] * more]) for b in range(0x80, 0xC0) for fill in (0x80, 0xBF))
    points = [ord(each.decode()) for each in ends if is_text(each)]
    return f"root ::= [\\U{min(points):08X}-\\U{max(points):08X}]" if points else None


def find_projector(
    model: str, revision: str | None, file: Path, extra: Sequence[str]
) -> Path | None:
    """Find the mmproj file that lies beside a model, unless the engine's own flags decide."""
    if "--no-mmproj" in extra or any(map(NAMES_PROJECTOR.match, extra)):
        return None
    if (named := ON_THE_HUB.fullmatch(model)) and not Path(model).expanduser().is_file():
        _download_projector(named[1], revision)
    metadata, own = read_metadata(file), NOT_OF_A_NAME.sub("", file.name.lower())
    width = metadata.get(f"{metadata.get('general.architecture')}.embedding_length")
    for each in sorted(file.parent.glob("*mmproj*.gguf"), key=lambda each: _rank(each.name)):
        with suppress(StartError):
            fits = read_metadata(each).get("clip.vision.projection_dim") == width
            if fits and own.startswith(NOT_OF_A_NAME.sub("", each.name.lower())):
                return each
    return None


def _download_projector(repo: str, revision: str | None) -> None:
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        files = list_repo_files(repo, revision=revision)
    except Exception:
        return  # Offline, one that came earlier is found all the same.
    if names := [each for each in files if re.fullmatch(r"[^/]*mmproj[^/]*\.gguf", each)]:
        try:
            hf_hub_download(repo, min(names, key=_rank), revision=revision)
        except Exception as error:
            raise StartError(
                f"cannot download the mmproj file of {repo} ({error!r:.200}); to serve only text,"
                " give --engine-args=--no-mmproj"
            ) from error


def _rank(name: str) -> tuple[bool, str]:
    """Prefer float16, which every device computes well."""
    return not re.search(r"(?<!b)fp?16", name.lower()), name
