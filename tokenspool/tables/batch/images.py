"""The image files that rows name.

A request names each by its digest, so it stays small and is the same wherever the file moves. The
file's bytes take that place only as the request is sent.
"""

import hashlib
import os
import re
from pathlib import Path

from tokenspool.client.images import data_url, is_on_server, read_image
from tokenspool.errors import StartError

NAMED = re.compile(r'(?<="url":")sha256:[0-9a-f]{64}(?=")')


class ImageFiles:
    def __init__(self, folder: Path):
        """A path counts from `folder`, or else from the working folder."""
        self._folder = folder
        self._known: dict[str, tuple[str, int]] = {}
        self._paths: dict[str, Path] = {}

    def name(self, cell: str, where: str) -> tuple[str, int]:
        """Return what a request has for a cell's image, and the bytes that sending it adds."""
        if is_on_server(cell):
            return cell, 0
        if cell not in self._known:
            given = Path(cell).expanduser() if cell.startswith("~/") else Path(cell)
            name, data = _read(path := self._find(given), where)
            self._known[cell], self._paths[name] = (name, len(data) * 4 // 3), path
        return self._known[cell]

    def inline(self, body: str) -> str:
        def url_of(found: re.Match[str]) -> str:
            if not (path := self._paths.get(found[0])):
                return found[0]
            name, data = _read(path, "during the run")
            if name != found[0]:
                raise StartError(f"{path} changed during the run. Run the command again.")
            return data_url(data)

        return NAMED.sub(url_of, body)

    def _find(self, given: Path) -> Path:
        beside = self._folder / given
        return given if not os.path.exists(beside) and os.path.exists(given) else beside


def _read(path: Path, where: str) -> tuple[str, bytes]:
    try:
        data = read_image(path)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartError(f"{where}: cannot send the image {str(path)[:300]}: {reason}") from error
    return f"sha256:{hashlib.sha256(data).hexdigest()}", data
