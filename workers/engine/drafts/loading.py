"""Deciding whether a worker drafts, and whether a draft model fits the one that it serves."""

import logging

from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings

log = logging.getLogger(__name__)


def may_draft(is_exact: bool, settings: WorkerSettings) -> bool:
    """Tell whether to draft, and warn of a draft model that goes unused.

    How many rows a step drafts follows the clock. Where logits depend on a batch's shape, even a
    seeded job that runs alone would then differ from run to run.
    """
    reason = None
    if settings.speculate == "off":
        reason = "--speculate is off"
    elif not is_exact:
        reason = "drafts need an exact worker, with the fused pass on the native or Triton kernels"
    if reason and settings.draft_model:
        log.warning("--draft-model %s is not loaded: %s", settings.draft_model, reason)
    return not reason


def check_vocabulary(own: Tokenizer, draft: Tokenizer, settings: WorkerSettings) -> None:
    """Refuse a draft model whose ids stand for other text. Added tokens may differ."""
    added = own.get_added_tokens_decoder().keys() | draft.get_added_tokens_decoder().keys()
    for token in range(own.get_vocab_size(with_added_tokens=False)):
        ours, theirs = own.id_to_token(token), draft.id_to_token(token)
        if ours != theirs and token not in added:
            found = "missing" if theirs is None else repr(theirs)
            raise StartError(
                f"--draft-model {settings.draft_model} has another vocabulary than"
                f" {settings.model}: token {token} is {found} there, not {ours!r};"
                " choose a smaller model of the same family"
            )
