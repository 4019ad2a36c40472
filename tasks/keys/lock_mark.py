"""A file that says that a server has had API keys, for when Redis has lost them."""

import hashlib
import os
from pathlib import Path

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.redis.address import RedisAddress

FOLDER = "~/.local/share/tokenspool"


class LockMark:
    def __init__(self, settings: ApiSettings):
        address = RedisAddress.parse(settings.redis_url)
        store = hashlib.sha256(f"{address.shown} {address.options['db']}".encode()).hexdigest()
        self.path = Path(settings.locked_file or f"{FOLDER}/locked-{store[:16]}").expanduser()
        self.is_set = os.path.exists(self.path)
        # Any other server is locked by its settings.
        self._is_needed = settings.may_go_without_key and not settings.api_key

    def set(self) -> None:
        if self._is_needed and not self.is_set:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            self.is_set = True
