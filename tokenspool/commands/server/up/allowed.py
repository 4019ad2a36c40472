"""What the operator allows an added model to read, whoever has put it on the list."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from tokenspool.errors import StartError
from tokenspool.tasks.models.options import HUB_NAME, OPERATOR_COMMAND


def check_source(source: str, folders: Sequence[Path]) -> None:
    """Refuse what is neither on the hub nor in one of the folders, without saying if it exists."""
    path = Path(os.path.expanduser(source))
    if HUB_NAME.fullmatch(source) and not path.exists():
        return
    if not any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise StartError(
            f"{source} is neither a name on the hub nor in a folder that --model-dir allows; add"
            f" it with {OPERATOR_COMMAND}"
        )


def vouch_for(options: str, data_dir: Path) -> None:
    """Record that the operator gave these options. Only the operator can write that folder."""
    (file := _voucher(options, data_dir)).parent.mkdir(parents=True, exist_ok=True)
    file.touch()


def is_vouched_for(options: str, data_dir: Path) -> bool:
    return _voucher(options, data_dir).is_file()


def _voucher(options: str, data_dir: Path) -> Path:
    return data_dir / "allowed" / hashlib.sha256(options.encode()).hexdigest()
