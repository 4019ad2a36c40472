"""The /v1/keys routes, by which admins manage API keys and any caller reads its own."""

import time
from typing import Annotated, Any, Literal

from flask import Blueprint, request
from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field
from typing_extensions import TypedDict

from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.keys import store
from tokenspool.tasks.keys.store import ApiKey, ApiKeyJson, KeyConflictError, Keys
from tokenspool.units import parse_bytes, parse_end
from tokenspool.web.http.access.callers import caller, require_admin
from tokenspool.web.http.access.peers import is_own_user
from tokenspool.web.http.openapi.declarations import takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import ApiError, did_you_mean, invalid, quoted
from tokenspool.web.http.request.fields import WHOLE, Strict
from tokenspool.web.http.services import services

routes = Blueprint("keys", __name__, url_prefix="/v1/keys")

FIRST_KEY_NOTICE = "This is the server's first key. From now on, every request needs a key."


def _as_bytes(value: Any) -> Any:
    if isinstance(value, str) and (value := parse_bytes(value)) is None:
        raise ValueError("Give bytes, or a size such as 2GB")
    return value


def _as_end(value: Any) -> Any:
    return parse_end(str(value)) if type(value) in (str, int, float) else value


Name = Annotated[str, AfterValidator(store.check_name)]
Bytes = Annotated[
    int, Field(ge=0, le=10**15), WHOLE, BeforeValidator(_as_bytes, json_schema_input_type=int | str)
]
End = Annotated[float, BeforeValidator(_as_end, json_schema_input_type=float | str)]
ModelNames = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    Field(min_length=1, max_length=store.MAX_MODELS),
]


class KeyChanges(Strict):
    """What is left out stays as it is. A null lifts a limit."""

    model_config = ConfigDict(extra="forbid")

    name: Name | None = None
    admin: bool = False
    max_jobs: Annotated[int, Field(ge=0, le=store.MAX_JOBS), WHOLE] | None = None
    max_storage: Bytes | None = Field(None, description="Bytes, or a size such as 2GB.")
    highest_priority: Priority = "high"
    tokens_per_day: Annotated[int, Field(ge=0, le=store.MAX_TOKENS_PER_DAY), WHOLE] | None = None
    models: ModelNames | None = None
    expires_at: End | None = Field(
        None,
        description="A Unix time, an ISO date or time, or a time from now such as 30d.",
        validation_alias=AliasChoices("expires_at", "expires"),
    )


class NewKeyRequest(KeyChanges):
    """What is left out is no limit."""

    name: Name


class KeyListJson(TypedDict):
    object: Literal["list"]
    data: list[ApiKeyJson]


class ChangedKeyJson(ApiKeyJson):
    notice: str | None


class NewKeyJson(ChangedKeyJson):
    key: str


class CurrentKeyJson(ApiKeyJson):
    keys_required: bool


@routes.get("/current")
def current() -> CurrentKeyJson:
    """Read the caller's own key, with its limits and what is left of today's budget."""
    keyring = services().keyring
    shown = Keys(services().redis).describe(keyring.key_of(caller().owner))
    return {**shown, "keys_required": keyring.is_locked}


@routes.get("")
def list_keys() -> KeyListJson:
    """List the keys, oldest first and the revoked ones too; for admins."""
    keys = _keys()
    return {"object": "list", "data": [keys.describe(each) for each in keys.read().keys]}


@routes.post("")
@takes(NewKeyRequest)
def create() -> tuple[NewKeyJson, Literal[201]]:
    """Make a key, whose secret is in this answer only; for admins."""
    keys, asked = _keys(), validate(NewKeyRequest, read_body())
    if is_first := not services().keyring.is_locked:
        _prepare_to_lock(asked)
    secret, made = keys.create(**asked.model_dump())
    if is_first:
        _wait_until_in_force()
    notice = FIRST_KEY_NOTICE if is_first else keys.notice(None, made)
    return {"key": secret, **keys.describe(made), "notice": notice}, 201


@routes.get("/<path:key_id>")
def get(key_id: str) -> ApiKeyJson:
    """Read a key, by its id or name; for admins."""
    keys = _keys()
    return keys.describe(_find(keys, key_id))


@routes.patch("/<path:key_id>")
@takes(KeyChanges)
def update(key_id: str) -> ChangedKeyJson:
    """Change a key, whose secret stays the same; for admins."""
    keys, body = _keys(), read_body()
    asked = validate(KeyChanges, body).model_dump()
    named = ["expires_at" if name == "expires" else name for name in body]
    if unknown := next((name for name in named if name not in asked), None):
        message = f"{quoted(unknown)} is not a field.{did_you_mean(unknown, asked)}"
        raise invalid(unknown[:200], message, "unknown_field")
    old = _find(keys, key_id)
    asked["name"] = asked["name"] or old.name
    new = keys.update(old, **{name: asked[name] for name in named})
    _wait_until_in_force()
    return {**keys.describe(new), "notice": keys.notice(old, new)}


@routes.delete("/<path:key_id>")
def revoke(key_id: str) -> ApiKeyJson:
    """Revoke a key for good. It stays in the list; for admins."""
    keys = _keys()
    revoked = keys.revoke(_find(keys, key_id))
    _wait_until_in_force()
    return keys.describe(revoked)


def _keys() -> Keys:
    require_admin("manage API keys")
    # A key that revokes itself still gets its answer.
    services().keyring.note_client(request.environ["gunicorn.socket"], "")
    return Keys(services().redis, _keep_an_admin)


def _find(keys: Keys, id_or_name: str) -> ApiKey:
    if not (named := keys.read().named(id_or_name)):
        # What was given may be the key itself, so it is not repeated.
        raise ApiError(404, "key_not_found", "No API key has that id or name.")
    return named[-1]


def _keep_an_admin(keys: list[ApiKey]) -> None:
    has_stored_admin = any(each.admin and each.status == "active" for each in keys)
    if not (has_stored_admin or services().keyring.has_unstored_key):
        raise KeyConflictError(
            "last_admin_key",
            "That would leave no admin key. Create another first, or use `tokenspool keys` on the"
            " server.",
        )


def _prepare_to_lock(asked: NewKeyRequest) -> None:
    """Refuse a first key that would lock its maker or the server's owner out, or set the mark."""
    if not is_own_user(request.environ["gunicorn.socket"]):
        message = (
            "The first key locks everyone else out, so only the user who started the server may"
            " make it, on its host: `tokenspool keys create NAME --admin`."
        )
        raise ApiError(403, "user_not_allowed", message)
    if not asked.admin:
        message = (
            "Once there is a key, every request needs one, yours too. So make an admin key for"
            ' yourself first, with "admin": true.'
        )
        raise invalid("admin", message, "first_key_not_admin")
    mark = services().keyring.mark
    try:
        mark.set()
    except OSError as error:
        message = f"The server cannot write {mark.path} ({error.strerror}). Set --locked-file."
        raise KeyConflictError("cannot_lock", message) from error


def _wait_until_in_force() -> None:
    time.sleep(2 * store.REFRESH_EVERY)
    services().keyring.refresh()
