"""Getting the images that requests name: inline, in an uploaded file, by digest or at a URL."""

import base64
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http.client import HTTPException, HTTPResponse
from urllib.parse import urljoin

import gevent

from tokenspool import __version__
from tokenspool.errors import first_line
from tokenspool.tasks import confined
from tokenspool.tasks.archive.store import Archive
from tokenspool.tasks.batches.files import File, Files
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.images.limits import MAX_CHECK_SECONDS, MAX_IMAGE_BYTES
from tokenspool.tasks.images.store import ImageFile, Images
from tokenspool.tasks.pacing import paced
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.request.errors import quoted
from tokenspool.web.http.services.turns import Turns
from tokenspool.web.relay.webhooks.guard import Address, is_listed, is_public
from tokenspool.web.relay.webhooks.post import ForbiddenTargetError, exchange

# What stands for an image in a stored request, and names it in a new one.
STORED = re.compile(r"sha256:([0-9a-f]{64})")
PIECE = 2**18
FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
CHECKS_AT_ONCE, FETCHES_AT_ONCE = 2, 8
MAX_FETCH_SECONDS = 20
MAX_REDIRECTS = 3
FETCH_HEADERS = {"Accept": "image/*", "User-Agent": f"tokenspool/{__version__}"}
NOT_FETCHED = "Send it inline or as an uploaded file, or have the operator set --image-urls"


class ImageError(Exception):
    """An image cannot be taken. The message gives the cause and the cure, with no full stop."""

    def __init__(self, message: str, code: str = "invalid_image"):
        super().__init__(message)
        self.code = code


class ImageReader:
    """Each way to get an image raises ImageError if it cannot be had or is no sound image."""

    def __init__(self, redis: RedisClient, settings: ApiSettings, archive: Archive | None = None):
        self._images, self._files = Images(redis, archive), Files(redis, archive)
        self._allowed = settings.image_urls
        self._checking, self._fetching = Turns(CHECKS_AT_ONCE), Turns(FETCHES_AT_ONCE)

    def stored(self, owner: str, digest: str) -> ImageFile:
        if not (found := self._images.find_anywhere(owner, digest)):
            raise ImageError("this API key has no such image any more. Send it again", "image_gone")
        return found

    def inline(self, owner: str, text: str) -> ImageFile:
        data = _from_base64(text)
        return self._identified(owner, lambda: data)

    def uploaded(self, owner: str, file_id: str) -> ImageFile:
        file = self._files.get(file_id) if re.fullmatch("file-[0-9a-f]{40}", file_id) else None
        if not file or file.owner != owner:
            message = f"there is no file {quoted(file_id)}. It may have expired or been deleted"
            raise ImageError(message, "file_not_found")
        _check_size(file.size)
        # It is read again if it must be stored, so that a request never holds all of its files.
        return self._identified(owner, partial(self._content, file))

    def fetched(self, owner: str, url: str) -> ImageFile:
        if url.startswith("data:"):
            raise ImageError("a data: URL must be in base64, as in data:image/png;base64,iVBOR")
        if not self._allowed:
            raise ImageError(f"this server fetches no URL. {NOT_FETCHED}", "image_url_not_allowed")
        slow = ImageError(f"its URL took over {MAX_FETCH_SECONDS} seconds", "invalid_image_url")
        try:
            with self._fetching.take(owner), gevent.Timeout(MAX_FETCH_SECONDS, slow):
                data = self._fetch(url)
        except ForbiddenTargetError:
            message = f"this server may not fetch its URL. {NOT_FETCHED}"
            raise ImageError(message, "image_url_not_allowed") from None
        except (OSError, ValueError, HTTPException) as error:
            message = f"its URL cannot be fetched: {first_line(error)[:200]}"
            raise ImageError(message, "invalid_image_url") from error
        return self._identified(owner, lambda: data)

    def _identified(self, owner: str, read: Callable[[], bytes]) -> ImageFile:
        """Hash a file. Only one that the key has not stored yet is decoded."""
        with self._checking.take(owner):
            data, hashed = read(), hashlib.sha256()
            for start in paced(range(0, len(data), PIECE)):
                hashed.update(data[start : start + PIECE])
            if found := self._images.find(owner, digest := hashed.hexdigest()):
                return replace(found, read=read)
            return ImageFile(digest, *_measure(data), len(data), read)

    def _content(self, file: File) -> bytes:
        return b"".join(self._files.read(file))

    def _fetch(self, url: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            with exchange("GET", url, FETCH_HEADERS, None, partial(self._permits, url)) as answer:
                if answer.status == 200:
                    return _body_of(answer)
                if not (answer.status // 100 == 3 and (target := answer.getheader("Location"))):
                    raise ValueError(f"it answers {answer.status}")
            url = urljoin(url, target)
        raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")

    def _permits(self, url: str, address: Address) -> bool:
        listed = [each for each in self._allowed if each != "public"]
        return is_listed(listed, url, address) or ("public" in self._allowed and is_public(address))


def _measure(data: bytes) -> tuple[int, int]:
    """Decode an image in a child process, where a decoder can neither stall nor crash the API."""
    try:
        answer = confined.call("tokenspool.tasks.images.check", data)
    except confined.OverLimitError:
        answer = (
            f"it is damaged, or takes over {MAX_CHECK_SECONDS} seconds to decode. Save it again"
        )
    if isinstance(answer, str):
        raise ImageError(answer)
    return answer[0], answer[1]


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"its file is over {MAX_IMAGE_BYTES:,} bytes. Scale it down")


def _body_of(answer: HTTPResponse) -> bytes:
    _check_size(answer.length or 0)
    data = bytearray()
    for piece in paced(iter(partial(answer.read, PIECE), b"")):
        data += piece
        _check_size(len(data))
    return bytes(data)


def _from_base64(text: str) -> bytes:
    """Decode either alphabet, with or without line breaks and padding, a piece at a time."""
    pieces, rest = [], ""
    try:
        for start in paced(range(0, len(text), PIECE)):
            signs = rest + text[start : start + PIECE].translate(FROM_URL_SAFE)
            whole = len(signs) // 4 * 4
            pieces.append(base64.b64decode(signs[:whole], validate=True))
            rest = signs[whole:]
        pieces.append(base64.b64decode(rest + "=" * (-len(rest) % 4), validate=True))
    except ValueError:
        raise ImageError("its data is not valid base64") from None
    return b"".join(pieces)
