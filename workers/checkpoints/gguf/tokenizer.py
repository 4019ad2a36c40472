"""Rebuilding a tokenizer from a GGUF file's metadata, so that it splits text as llama.cpp does."""

import re
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
SPACE = "▁"
BERT_UNKNOWN, BERT_CLS, BERT_SEP = 100, 101, 102
BRACKETED = re.compile(r"\[.+\]")

# A file holds only a name for the patterns that cut its text into words.
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SIGNS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}"
QWEN2 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}"
QWEN35 = rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}"
GPT4O = (
    rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?|{LEAD}{UPPER}+{LOWER}*{SUFFIX}?"
    rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{BLANKS}"
)
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + BLANKS,
)


class Family(NamedTuple):
    patterns: tuple[str, ...]
    whole_words_first: bool = False
    adds_bos: bool = False  # the default, if the file does not say


FAMILIES = {
    name: family
    for names, family in {
        "gpt-2 phi-2 mpt olmo jais exaone4 gigachat mellum trillion": Family((GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b": Family((r"\p{N}", GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2": Family((LLAMA3,), True, True),
        "dbrx smaug-bpe chatglm-bpe": Family((LLAMA3,)),
        "glm4 glm5": Family((LLAMA3,), True),
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open grok-2": Family((QWEN2,)),
        "qwen35": Family((QWEN35,)),
        "tekken pixtral": Family((TEKKEN,), True, True),
        "gpt-4o llama4 minimax-m2": Family((GPT4O,)),
        "deepseek-v3 hunyuan-dense": Family(DEEPSEEK3),
        "falcon": Family((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
        "default": Family((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}


class UnknownTokenizerError(Exception):
    """The file is sound, and its kind of tokenizer is not one that can be rebuilt here."""


def build_tokenizer(fields: dict[str, Any], architecture: str, embeds: bool = False) -> Tokenizer:
    """`fields` are the file's `tokenizer.ggml.` entries, without that prefix."""
    tokens: list[str] = fields["tokens"]
    kinds = fields.get("token_type") or [NORMAL] * len(tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if fields["model"] == "gpt2":
        # llama.cpp guesses for an old file that names none, and then splits text wrongly.
        if not (name := fields.get("pre")):
            raise UnknownTokenizerError("an unnamed pre-tokenizer (a newer conversion names it)")
        if not (family := FAMILIES.get(name)):
            raise UnknownTokenizerError(f"the pre-tokenizer {name!r}")
        tokenizer, adds_bos = (
            _byte_level(vocabulary, _listed_merges(fields), family),
            family.adds_bos,
        )
    elif fields["model"] == "llama":
        merges = _merges_by_score(vocabulary, fields["scores"], kinds)
        has_prefix = fields.get("add_space_prefix", True)
        tokenizer, adds_bos = _sentencepiece(vocabulary, merges, has_prefix), True
    elif fields["model"] == "gemma4":
        tokenizer, adds_bos = _sentencepiece(vocabulary, _listed_merges(fields), False), True
    elif fields["model"] == "bert":
        tokenizer, adds_bos = _wordpiece(tokens, kinds, fields), True
    elif fields["model"] == "t5":
        tokenizer, adds_bos = _unigram(tokens, fields), False
    else:
        raise UnknownTokenizerError(f"the tokenizer {fields['model']!r}")

    for wanted, is_special in (((UNKNOWN, CONTROL), True), ((USER_DEFINED,), False)):
        tokenizer.add_tokens(
            [
                AddedToken(t, special=is_special, normalized=False, rstrip=_strips(architecture, t))
                for t, kind in zip(tokens, kinds, strict=True)
                if kind in wanted and t
            ]
        )
    if ends := _ends(fields, adds_bos, embeds):
        # A template's pieces are split at spaces and colons, so these go by names of ours.
        named = [{"id": name, "ids": [n], "tokens": [tokens[n]]} for name, n in ends.items()]
        template = " ".join(each for each in ("BOS", "$A", "EOS") if each in {*ends, "$A"})
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=named)
    return tokenizer


def _ends(fields: dict[str, Any], adds_bos: bool, embeds: bool) -> dict[str, int]:
    """Find the tokens that go around a text. A prompt to go on from gets no EOS."""
    if fields["model"] == "bert":
        first = fields.get("bos_token_id", fields.get("cls_token_id", BERT_CLS))
        # GGUF itself misspells this key.
        return {"BOS": first, "EOS": fields.get("seperator_token_id", BERT_SEP)}
    ends = {
        "BOS": fields.get("add_bos_token", adds_bos) and "bos_token_id",
        "EOS": embeds and fields.get("add_eos_token", fields["model"] == "t5") and "eos_token_id",
    }
    return {name: fields[key] for name, key in ends.items() if key in fields}


def _wordpiece(tokens: list[str], kinds: list[int], fields: dict[str, Any]) -> Tokenizer:
    """Rebuild WordPiece. GGUF marks a word's first piece, where BERT marks the later ones."""

    def piece(token: str, kind: int) -> str:
        if token.startswith(SPACE):
            return token[1:]
        return f"##{token}" if kind == NORMAL and not BRACKETED.fullmatch(token) else token

    pieces = list(map(piece, tokens, kinds))
    unknown = pieces[fields.get("unknown_token_id", BERT_UNKNOWN)]
    vocabulary = {each: number for number, each in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=fields.get("normalizer.lowercase", True),
        strip_accents=fields.get("normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return tokenizer


def _unigram(tokens: list[str], fields: dict[str, Any]) -> Tokenizer:
    scored = list(zip(tokens, fields["scores"], strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, fields.get("unknown_token_id", 2)))
    steps: list[Any] = []
    if table := fields.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(byte & 0xFF for byte in table)))
    if fields.get("remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if fields.get("add_space_prefix") else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    return tokenizer


def _byte_level(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], family: Family
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family.whole_words_first))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool
) -> Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    writing: list[Any] = [normalizers.Replace(" ", SPACE)]
    reading: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix:
        writing.append(normalizers.Prepend(SPACE))
        reading.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(writing)
    tokenizer.decoder = decoders.Sequence(reading)
    return tokenizer


def _listed_merges(fields: dict[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in fields["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _merges_by_score(
    vocabulary: dict[str, int], scores: list[float], kinds: list[int]
) -> list[tuple[str, str]]:
    """SentencePiece has no list of merges: it joins the neighbours that make the best piece."""
    ranked = sorted(
        (-scores[number], -cut, number, piece[:cut], piece[cut:])
        for piece, number in vocabulary.items()
        if kinds[number] == NORMAL
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    )
    return [(left, right) for *_, left, right in ranked]


def _strips(architecture: str, token: str) -> bool:
    """Tell whether a token swallows the blanks after it. Phi-3's do, and no file says so."""
    return architecture == "phi3" and token not in ("<unk>", "<s>", "<|endoftext|>")
