"""Telling a model that scores or labels text, whose states make neither answers nor vectors."""

import re
from collections.abc import Sequence

# Parts of the names of such architectures, in transformers and in models with their own code.
HEADS = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Ranking|Reward")
NOT_SERVED = "Classifiers are not served"


def gives_one_score(architectures: Sequence[str] | None, labels: int) -> bool:
    """Tell a cross-encoder, which is a classifier of a whole text that has one label."""
    return labels == 1 and any(n.endswith("SequenceClassification") for n in architectures or ())


def other_head_reason(architectures: Sequence[str] | None, labels: int) -> str | None:
    """Say why a checkpoint neither generates nor embeds, if its head is of this kind."""
    if not (name := next(filter(HEADS.search, architectures or ()), None)):
        return None
    if gives_one_score(architectures, labels):
        return f"it is a reranker, whose {name} gives a score and no text"
    if name.endswith("Ranking"):
        return f"it is a reranker whose {name} needs its own code, which is never run"
    return f"it is a classifier, whose {name} gives labels or scores. {NOT_SERVED}"
