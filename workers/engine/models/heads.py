"""Telling a model that scores or labels text, whose states make neither answers nor vectors."""

import re
from collections.abc import Sequence

# Parts of the names of such architectures, in transformers and in models with their own code.
HEADS = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Ranking|Reward")
NOT_SERVED = "Rerankers and classifiers are not served yet"
RERANKER = f"it is a reranker, which scores a pair of texts. {NOT_SERVED}"


def other_head_reason(architectures: Sequence[str] | None, labels: int) -> str | None:
    """Say why a checkpoint is not served, if its head is of this kind."""
    if not (name := next(filter(HEADS.search, architectures or ()), None)):
        return None
    if name.endswith("Ranking") or (name.endswith("SequenceClassification") and labels == 1):
        return f"it is a reranker or a like model, whose {name} gives one score. {NOT_SERVED}"
    return f"it is a classifier, whose {name} gives labels or scores. {NOT_SERVED}"
