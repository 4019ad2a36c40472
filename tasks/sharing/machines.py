"""The machines that may join, and the certificate that they trust, as files in the data folder.

None of it is in Redis, so nothing that is written there can admit a machine or bring one back.
"""

import contextlib
import hmac
import os
import secrets
import ssl
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tokenspool.tasks.sharing.address import NAME, JoinAddress, Place, pin_of

CERTIFICATE_START = "-----BEGIN CERTIFICATE-----"


class Machine(NamedTuple):
    name: str
    added_at: int
    seen_at: int | None


class Machines:
    """A machine is a file with its secret and when it was added. Its mtime is when it was seen."""

    def __init__(self, data_dir: Path):
        self.folder = data_dir / "share"
        self.key_file = self.folder / "key.pem"  # with the certificate
        self._machines = self.folder / "machines"

    @property
    def is_shared(self) -> bool:
        """Whether the folder has ever been shared."""
        return os.path.exists(self.key_file)

    def share_at(self, place: Place) -> bool:
        """Record where others reach this machine. Tell whether it is shared for the first time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)  # One that was copied from a backup may be open to everyone.
        self._machines.mkdir(exist_ok=True)
        (self.folder / "place").write_text(str(place))
        return not self.is_shared and self._create(self.key_file, _new_certificate())

    def add(self, name: str) -> bool:
        """Tell whether the name was free."""
        return self._create(self._machines / name, f"{secrets.token_hex(24)} {int(time.time())}")

    def revoke(self, name: str) -> bool:
        """Tell whether there was such a machine."""
        if not self._secret(name):
            return False
        (self._machines / name).unlink(missing_ok=True)
        _sync(self._machines)
        return True

    def address(self, name: str) -> JoinAddress | None:
        if not (secret := self._secret(name)):
            return None
        certificate = CERTIFICATE_START + self.key_file.read_text().partition(CERTIFICATE_START)[2]
        place = Place.parse((self.folder / "place").read_text())
        return JoinAddress(name, secret, place, pin_of(ssl.PEM_cert_to_DER_cert(certificate)))

    def admits(self, name: str, secret: str) -> bool:
        known = self._secret(name)
        return bool(known) and hmac.compare_digest(known.encode(), secret.encode())

    def note_seen(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._machines / name)

    def list(self) -> list[Machine]:
        return [
            Machine(file.name, int(file.read_text().split()[1]), int(file.stat().st_mtime) or None)
            for file in sorted(self._machines.glob("*"))
            if NAME.fullmatch(file.name)
        ]

    def _secret(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            if NAME.fullmatch(name):
                return (self._machines / name).read_text().partition(" ")[0]
        return ""

    def _create(self, file: Path, text: str) -> bool:
        """Write a private file whole, unless it exists. Tell whether it was written."""
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
            draft.write(text)
            draft.flush()
            os.utime(draft.name, (0, 0))
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, file)
            except FileExistsError:
                return False
        _sync(file.parent)
        return True


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _new_certificate() -> str:
    """Make a key and its certificate. Only the pin is checked, so it has no host and no end."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tokenspool")
    since, until = datetime(2000, 1, 1), datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate
    ).decode()
