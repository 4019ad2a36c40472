"""The model of a batch's lines that name none."""

import time

from tokenspool.tasks.batches.lease import BatchLease
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.models.catalog import AmbiguousModelError, ModelLoadingError
from tokenspool.web.batches.endpoints import ENDPOINTS
from tokenspool.web.http.services.models import Models

# A killed worker looks live for one lease, beside the model that has taken its place.
LEASES_OF_PATIENCE = 3


class DefaultModel:
    """It is the default when the first such line is submitted, so one batch never mixes two."""

    def __init__(self, models: Models, batch: Batch, lease: BatchLease):
        self._models = models
        self._lease = lease
        self._task = ENDPOINTS[batch.endpoint].task
        self._pinned = batch.default_model
        self._ambiguous_since: float | None = None

    def name(self) -> str:
        """Return its name. While the lack of one may still pass, the error is one to retry."""
        if not self._pinned:
            self._pinned = self._lease.pin_model(self._find())
        return self._pinned

    def _find(self) -> str:
        try:
            return self._models.find(None, self._task).name
        except AmbiguousModelError as error:
            self._ambiguous_since = self._ambiguous_since or time.monotonic()
            if time.monotonic() - self._ambiguous_since > LEASES_OF_PATIENCE * self._lease.seconds:
                raise
            raise ModelLoadingError(error) from None
