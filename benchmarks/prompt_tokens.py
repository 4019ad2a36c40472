"""The tokens that a server makes of a workload's prompts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenspool.workers.checkpoints.gguf.description import describe_gguf


def prompt_encoder(files: Path) -> Callable[[str], list[int]]:
    """Encode prompts as a user's turn, for a checkpoint's folder or a GGUF file."""
    tokenizer: Any
    if files.is_file():
        described = describe_gguf(files, files.name)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(described.identity.tokenizer),
            chat_template=described.name.chat_template,
            **described.name.special_tokens,
        )
    else:
        tokenizer = AutoTokenizer.from_pretrained(files)

    def encode(prompt: str) -> list[int]:
        chat = [{"role": "user", "content": prompt}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    return encode
