"""Checking an outside engine's adapters, address and key. The last two stay out of messages."""

import argparse
import contextlib
import re
from urllib.parse import urlsplit

VISIBLE_ASCII = re.compile(r"[!-~]*")


def parse_engine_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if "@" in url.netloc:
            raise argparse.ArgumentTypeError("it may hold no password; use --engine-key")
        is_tcp = url.scheme in ("http", "https") and url.hostname and url.port != 0
        is_unix = url.scheme == "unix" and url.path and not url.netloc
        if not text or is_unix or (is_tcp and not url.query and VISIBLE_ASCII.fullmatch(text)):
            return text
    raise argparse.ArgumentTypeError("it must be http://HOST:PORT, https://HOST or unix:///PATH")


def parse_engine_key(text: str) -> str:
    if not VISIBLE_ASCII.fullmatch(text):
        raise argparse.ArgumentTypeError("it may hold only visible ASCII characters")
    return text


def parse_adapter(text: str) -> str:
    if not re.fullmatch(r"[\w./~][\w./~:@+-]{0,199}=[^,]+", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=PATH, with a name of up to 200 letters, digits and ./~:@+-_"
            " and a path without a comma"
        )
    return text
