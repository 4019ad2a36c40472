"""The tokens that end an answer in a GGUF file: the same as llama.cpp finds."""

from typing import Any

# A file names at most three ends, and often only one. llama.cpp knows the others by their text.
ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("</s>", "<|flush|>", "<|calls|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_utterance>", "<|ifm|im_end|>", "<\uff5cend▁of▁sentence\uff5c>"),
}
# Each of these roles has one token: the one that the file names, or else one with such a text.
ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# By the kind of tokenizer, for a file that names no EOS.
USUAL_EOS = {"llama": 2, "gpt2": 11, "t5": 1}


def end_ids(fields: dict[str, Any]) -> list[int]:
    """`fields` are the file's `tokenizer.ggml.` entries, without that prefix."""
    tokens: list[str] = fields["tokens"]
    ids = {token: number for number, token in enumerate(tokens)}
    ends = {ids[token] for token in ENDS & ids.keys()}
    for role, texts in ROLES.items():
        named = fields.get(f"{role}_token_id", -1)
        usual = USUAL_EOS.get(fields["model"], -1) if role == "eos" else -1
        choices = [named, usual, *(ids.get(text, -1) for text in texts)]
        ends.update([each for each in choices if 0 <= each < len(tokens)][:1])
    found = {tokens[number] for number in ends}
    # In gpt-oss and Solar, this closes only one message of a turn.
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        ends.discard(ids.get("<|end|>", -1))
    # In Gemma 4, PLaMo and Beam, this is plain HTML.
    if found & {"<|tool_response>", "<|plamo:eos|>"} or '<rfl:parameter name="' in ids:
        ends.discard(ids.get("</s>", -1))
    return sorted(ends)
