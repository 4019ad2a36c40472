"""The ways in which the store fails or refuses a call."""

from collections.abc import Sequence
from typing import Any

from tokenspool.units import DAY, show_bytes, show_moment


class RedisAwayError(Exception):
    """Redis did not answer, or cannot take writes now. The same call may work later."""

    # Fit for any caller, unlike the message, which has Redis's address.
    reason = "Redis is not answering"
    code = "redis_unavailable"

    def __init__(self, message: str, *, may_have_run: bool = False):
        super().__init__(message)
        self.may_have_run = may_have_run


class DiskFullError(RedisAwayError):
    """Redis takes no writes, since its last one did not reach the disk."""

    reason = "Redis cannot write to its disk, which may be full"


class RedisDeniedError(RedisAwayError):
    """The ACL of our Redis user forbids the call, until an operator changes it."""

    reason = "Redis's ACL denies this server a command that it needs"


class DatabaseAwayError(RedisAwayError):
    """The archive's database did not answer. Whatever waits out Redis's outages waits this out."""

    reason = "The archive's database is not answering"
    code = "database_unavailable"


class WrongDatabaseError(DatabaseAwayError):
    """This process lacks the database that the store uses, until an operator gives it that."""

    reason = "This API process does not have the archive's database"


class CallInDoubtError(RedisAwayError):
    """A request equals a call whose API process may be dead, or may only be reconnecting."""

    reason = "Redis has only just come back"


class RedisFullError(Exception):
    """Redis is too near its memory limit to take another job."""

    reason = "Redis is near its memory limit"


class DiskLowError(RedisFullError):
    """Redis's disk has too little room to take another job."""

    reason = "Redis's disk is nearly full"


class QueueFullError(Exception):
    """As many jobs are waiting as the model's queue may hold."""


class OwnerFullError(Exception):
    """The API key has as many unfinished jobs as it may."""


class StorageFullError(Exception):
    """The API key keeps as many bytes as it may."""

    def __init__(self, used: int, wanted: int, most: int):
        super().__init__(
            f"This API key may store {show_bytes(most)}. It has {show_bytes(used)} in files and"
            f" jobs, and this needs {show_bytes(wanted)} more. Delete some, or let them expire."
        )


class BudgetError(Exception):
    """The API key's daily budget has no room for a request's tokens."""

    def __init__(self, wanted: int, most: int, used: int, reserved: int, day: int):
        self.resets_at = (day + 1) * DAY
        self.fits_today, self.fits_a_day = used + wanted <= most, wanted <= most
        self.most = most
        cure = f"The budget starts again at {show_moment(self.resets_at)}."
        if self.fits_today:
            cure = f"Unfinished jobs have reserved {reserved:,}, so try again when some have ended."
        elif not self.fits_a_day:
            cure = "Ask for fewer, or have an admin raise the budget."
        super().__init__(
            f"This API key may use {most:,} tokens a day, and has used {used:,} today. This request"
            f" needs {wanted:,}, for its prompt and max_tokens. {cure}"
        )


class KeyReusedError(Exception):
    """An idempotency key already names a job that was made from another request."""


class KeyArchivedError(Exception):
    """An idempotency key may name a job that has moved to the archive."""


class ModelGoneError(Exception):
    """The model was removed or replaced between being chosen and being used."""


class FileGoneError(Exception):
    """A file was deleted, or expired, while it was being written or read."""


class ImageGoneError(Exception):
    """An image went with the last job or stored response that had it."""

    def __init__(self) -> None:
        super().__init__("One of the images is no longer stored")


class NotInputError(Exception):
    """The file holds no requests, but a batch's results or a table."""


# By the first word of a function's answer. The rest of the answer are the error's arguments.
REFUSALS: dict[str, type[Exception]] = {
    "redis_full": RedisFullError,
    "disk_low": DiskLowError,
    "queue_full": QueueFullError,
    "owner_full": OwnerFullError,
    "storage_full": StorageFullError,
    "beyond_budget": BudgetError,
    "key_reused": KeyReusedError,
    "key_archived": KeyArchivedError,
    "model_gone": ModelGoneError,
    "staged_lost": RedisAwayError,
    "in_doubt": CallInDoubtError,
    "gone": FileGoneError,
    "not_input": NotInputError,
}


def raise_refusal(answer: Sequence[Any]) -> None:
    if error := REFUSALS.get(answer[0]):
        raise error(*answer[1:])
