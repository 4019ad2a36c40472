"""The /v1/usage route: tokens by day, key and model, as JSON or CSV."""

import csv
import io
import re
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from typing import Annotated, Literal

from flask import Blueprint, Response
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from tokenspool.tasks.keys.usage import Selection, Tally, add_up, read_tallies
from tokenspool.tasks.pacing import paced
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request import query
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.services import services

routes = Blueprint("usage", __name__)

DEFAULT_DAYS = 30
MAX_ROWS = 100_000
# A spreadsheet takes a cell that starts so for a formula, a number or a date.
NOT_TEXT = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]|[\d.][\d\s.,:/%eE+\-]*$")  # noqa: RUF001


def _as_day(text: str) -> date:
    if not re.fullmatch(r"2[0-9]{3}-[0-9]{2}-[0-9]{2}|19[0-9]{2}-[0-9]{2}-[0-9]{2}", text):
        raise ValueError("Give a day such as 2027-01-31")
    return date.fromisoformat(text)


Day = Annotated[date, BeforeValidator(_as_day)]
Start = Annotated[Day | None, Field(description=f"In UTC. Default: {DEFAULT_DAYS} days in all.")]
End = Annotated[Day | None, Field(description="The last day, which is included. Default: today.")]
KeyName = Annotated[str, Field(description="A key's id or name.")]
ModelName = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]
Csv = Annotated[Response, "text/csv"]


class DailyUsageJson(TypedDict):
    day: str
    key: str | None
    key_name: str | None
    model: str
    jobs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class UsageReportJson(TypedDict):
    object: Literal["list"]
    start: str
    end: str
    data: list[DailyUsageJson]


@routes.get("/v1/usage")
def usage(
    *,
    start: Start = None,
    end: End = None,
    key: KeyName = "",
    model: ModelName = "",
    format: Literal["json", "csv"] = "json",
) -> UsageReportJson | Csv:
    """Read the tokens used, by day, key and model. Only an admin sees other keys'."""
    query.refuse_others(query.parameters_of(usage), "_")
    end = end or datetime.now(UTC).date()
    start = start or end - timedelta(DEFAULT_DAYS - 1)
    if start > end:
        raise invalid("start", f"start is {start}, which is after end: {end}.")
    keyring, wanted = services().keyring, Selection(start, end, _owners(key), model or None)
    sums = add_up(_tallies(wanted))
    rows: list[DailyUsageJson] = [
        {
            "day": group.day.isoformat(),
            "key": group.owner or None,
            "key_name": keyring.name_of(group.owner),
            "model": group.model,
            "jobs": jobs,
            "prompt_tokens": prompt,
            "cached_tokens": cached,
            "completion_tokens": completion,
        }
        for group, (jobs, prompt, cached, completion) in paced(sums)
    ]
    if format == "csv":
        saved_as = {"Content-Disposition": f'attachment; filename="usage-{start}-{end}.csv"'}
        return Response(_as_csv(rows), mimetype="text/csv", headers=saved_as)
    return {"object": "list", "start": str(start), "end": str(end), "data": rows}


def _tallies(wanted: Selection) -> list[Tally]:
    """Read Redis first, since a day is in the archive before it leaves there."""
    found = list(islice(read_tallies(services().redis, wanted), MAX_ROWS + 1))
    if database := services().database:
        from tokenspool.tasks.archive.usage import archived_tallies  # SQLAlchemy is slow to import.

        found += archived_tallies(database, wanted, MAX_ROWS + 1)
    if len(found) > MAX_ROWS:
        raise invalid("start", f"That is over {MAX_ROWS:,} rows. Ask for fewer days, or one key.")
    return [each for each in found if wanted.has(each.group)]


def _owners(id_or_name: str) -> frozenset[str] | None:
    who, known = caller(), services().keyring.refresh()
    if not id_or_name:
        return None if who.sees_all else frozenset([who.owner])
    if owners := frozenset(filter(who.sees, (each.id for each in known.named(id_or_name)))):
        return owners
    raise ApiError(404, "key_not_found", "No API key that you may see has that id or name.", "key")


def _as_csv(rows: list[DailyUsageJson]) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, list(DailyUsageJson.__annotations__))
    writer.writeheader()
    for row in paced(rows):
        writer.writerow({**row, "key_name": _text(row["key_name"]), "model": _text(row["model"])})
    # Without the mark, Excel reads the file in the system's code page.
    return text if (text := out.getvalue()).isascii() else f"\ufeff{text}"


def _text(name: str | None) -> str | None:
    return f"'{name}" if name and NOT_TEXT.match(name) else name
