"""The penalties for a job's earlier tokens, which vLLM takes for a part of the prompt.

They go into `logit_bias`, which may not hold them all. A token that is left out comes up too often,
so it is kept only with the chance that its penalty leaves it, and is otherwise drawn again.
"""

import math
import random
from collections import Counter
from itertools import islice

from tokenspool.workers.outside.engines.interface import Continuation
from tokenspool.workers.outside.errors import RefusedError

# vLLM's sampler holds this many in `logit_bias` or `allowed_token_ids`, and raises beyond it.
MAX_LISTED_TOKENS = 1024
MAX_DRAWS_PER_TOKEN = 64


class EarlierPenalties:
    def __init__(self, request: Continuation):
        self._spec = spec = request.spec
        self._dice = random.Random(request.seed())
        is_penalised = spec.presence_penalty or spec.frequency_penalty
        counts = Counter(request.generated if is_penalised else ())
        self._owed = {
            token: spec.presence_penalty + spec.frequency_penalty * count
            for token, count in counts.most_common()
        }
        self._unlisted: set[int] = set()
        self._turned_away: list[int] = []

    def __contains__(self, token: int) -> bool:
        return token in self._owed

    def added_to(self, bias: dict[int, float]) -> dict[int, float]:
        """Return `bias` with as many penalties as fit: those that were missed, then the largest."""
        wanted = dict.fromkeys([*bias, *self._turned_away, *self._owed])
        listed = self.for_tokens(list(islice(wanted, MAX_LISTED_TOKENS)), bias)
        self._unlisted = self._owed.keys() - listed.keys()
        # Drawing again can make a token rarer, but not commoner.
        is_favoured = any(self._owed[token] < 0 for token in self._unlisted)
        if is_favoured or len(self._turned_away) >= MAX_DRAWS_PER_TOKEN:
            raise RefusedError(
                f"it can be told the penalties of {MAX_LISTED_TOKENS:,} earlier tokens, and the job"
                f" needs {len(wanted):,}; send it again with a mild, positive penalty, or with none"
            )
        return listed

    def for_tokens(self, tokens: list[int], bias: dict[int, float]) -> dict[int, float]:
        """Return the bias and penalty of those of the tokens that have one."""
        changed = (token for token in tokens if token in bias or token in self._owed)
        return {token: bias.get(token, 0.0) - self._owed.get(token, 0.0) for token in changed}

    def keeps(self, token: int) -> bool:
        """Tell whether to keep a token that was drawn under the bias that `added_to` last gave."""
        if token not in self._unlisted:
            return True
        temperature = self._spec.temperature
        if temperature and self._dice.random() < math.exp(-self._owed[token] / temperature):
            return True
        self._turned_away.append(token)
        return False
