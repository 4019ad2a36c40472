"""The address that another machine joins by. It holds its credentials, and whom to trust."""

import argparse
import base64
import hashlib
import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tokenspool.errors import StartError

SCHEME = "tokenspool://"
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
PLACE = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})):(\d{1,5})", re.ASCII)
ADDRESS = re.compile(rf"{SCHEME}({NAME.pattern}):([0-9a-f]{{48}})@([^/]+)/([a-z2-7]{{52}})")


class Place(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := PLACE.fullmatch(text)) or not 0 < int(found[3]) < 2**16:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not HOST:PORT, such as 192.168.1.5:7000 or [fd00::5]:7000"
            )
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class JoinAddress:
    name: str  # of the machine that joins
    secret: str = field(repr=False)
    place: Place
    pin: str  # of the first machine's certificate

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            if found := ADDRESS.fullmatch(text.strip()):
                return cls(found[1], found[2], Place.parse(found[3]), found[4])
        except argparse.ArgumentTypeError:
            pass
        # It may hold a secret, so it is not repeated.
        raise StartError(
            f"the address to join is not of the form {SCHEME}NAME:SECRET@HOST:PORT/PIN; copy all"
            " of it from what `tokenspool up --share` or `tokenspool machines add` printed"
        )

    @property
    def url(self) -> str:
        return f"{SCHEME}{self.name}:{self.secret}@{self.place}/{self.pin}"


def pin_of(certificate: bytes) -> str:
    return base64.b32encode(hashlib.sha256(certificate).digest()).decode().rstrip("=").lower()
