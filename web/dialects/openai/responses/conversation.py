"""The items that a request takes from stored responses: by following one, or by reference."""

import re
from typing import Any, NamedTuple, cast

from tokenspool.tasks.jobs.job import Job, Link
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import as_response
from tokenspool.tasks.pacing import paced
from tokenspool.tasks.redis.records import dump_large, load_large
from tokenspool.web.dialects.openai.responses.items import Item, ItemReference, item_id
from tokenspool.web.dialects.openai.responses.stored import find_response, show_stored
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import ApiError, invalid, quoted
from tokenspool.web.http.request.fields import MAX_MESSAGES

Items = list[dict[str, Any]]

MAX_RECALLED_CHARACTERS = 16 * 2**20
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{40})([io])[0-9]+")
PREVIOUS = "previous_response_id"


class Conversation(NamedTuple):
    items: Items
    link: Link | None  # if it follows a response


class Recall:
    """Reads stored items for one request: only its caller's, and within one limit."""

    def __init__(self, store: Store, caller: Caller):
        self._store, self._caller = store, caller
        self._characters = 0
        self._read: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}

    def conversation(self, previous_id: str | None, given: list[Item]) -> Conversation:
        """Return all the items of a response, and the part of them that it has to store."""
        own = [
            self._referred(item.id, f"input[{index}].id")
            if isinstance(item, ItemReference)
            else item.kept()
            for index, item in enumerate(paced(given))
        ]
        if not previous_id:
            return Conversation(own, None)
        job = find_response(previous_id, self._store, self._caller, PREVIOUS)
        new = self._output(job, PREVIOUS) + own
        items = self._input(job, PREVIOUS) + new
        if len(items) > MAX_MESSAGES:
            message = f"The conversation has {len(items):,} items; the limit is {MAX_MESSAGES:,}."
            raise invalid(PREVIOUS, message)
        is_first = "items" in job.view
        return Conversation(items, Link("", items) if is_first else Link(job.id, new))

    def input_items(self, job: Job, param: str | None = None) -> Items:
        """Return the conversation before a response, each item with an id."""
        return [
            {"id": item_id(item["type"], job.id, f"i{index}"), "status": "completed", **item}
            for index, item in enumerate(paced(self._input(job, param)))
        ]

    def _input(self, job: Job, param: str | None) -> Items:
        if (whole := as_response(job.view).get("items")) is not None:
            return whole
        parts = []
        for follows, stored in paced(self._store.links(job.id)):
            self._count(stored, param)
            parts.append(load_large(stored))
            if not follows:
                return [item for part in reversed(parts) for item in part]
        message = "The conversation's earlier part was erased before this response was stored."
        raise ApiError(404, "previous_response_not_found", message, param)

    def _output(self, job: Job, param: str) -> Items:
        if job.is_open:
            raise invalid(param, "The previous response has not ended. Wait for it.")
        output = cast(Items, show_stored(job, self._store)["output"])
        for item in output:
            for part in item["content"] if item["type"] == "message" else ():
                part["logprobs"] = []
        return output

    def _referred(self, wanted: str, param: str) -> dict[str, Any]:
        """Find an item in the response that its id names."""
        found = ITEM_ID.fullmatch(wanted)
        item = self._items_of(found[1], found[2], param).get(wanted) if found else None
        if not item:
            message = (
                f"There is no item {quoted(wanted)}. Its response may have expired, been deleted"
                " or not been stored. Send the item itself."
            )
            raise ApiError(404, "item_not_found", message, param)
        self._count(dump_large(item).decode(), param)
        return item

    def _items_of(self, digits: str, side: str, param: str) -> dict[str, dict[str, Any]]:
        if (digits, side) not in self._read:
            try:
                job = find_response(f"resp_{digits}", self._store, self._caller)
            except ApiError:
                return {}
            items = self._output(job, param) if side == "o" else self.input_items(job, param)
            self._count(dump_large(items).decode(), param)
            self._read[digits, side] = {item["id"]: item for item in items}
        return self._read[digits, side]

    def _count(self, stored: str, param: str | None) -> None:
        self._characters += len(stored)
        if param and self._characters > MAX_RECALLED_CHARACTERS:
            message = (
                f"The stored items that the request needs are over {MAX_RECALLED_CHARACTERS:,}"
                " characters. Start a new conversation."
            )
            raise invalid(param, message)
