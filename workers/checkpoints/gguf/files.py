"""Finding a GGUF model's files, on this machine or on the hub."""

import re
from pathlib import Path

from tokenspool.errors import StartError, first_line
from tokenspool.workers.checkpoints.gguf.header import PART, parts_of

ON_THE_HUB = re.compile(r"([\w-][\w.-]*/[\w.-]+):([\w.-]+)")


def is_gguf(model: str) -> bool:
    """Tell whether a model is GGUF. Any other kind is a folder, so every file counts."""
    is_named_so = model.lower().endswith(".gguf") or ON_THE_HUB.fullmatch(model)
    return bool(is_named_so) or Path(model).expanduser().is_file()


def find_gguf(model: str, revision: str | None = None) -> Path:
    """Return the file that `FILE.gguf`, `REPO:Q4_K_M` or `REPO:FILE.gguf` names, downloaded."""
    if (file := Path(model).expanduser()).is_file():
        return parts_of(file)[0]
    if named := ON_THE_HUB.fullmatch(model):
        return _download(named[1], named[2], revision)
    if is_gguf(model):
        raise StartError(f"there is no file {model}")
    raise StartError(
        f"llama-server needs a GGUF file, and {model} is none; give --model FILE.gguf or"
        " --model REPO:Q4_K_M"
    )


def _download(repo: str, kind: str, revision: str | None) -> Path:
    from tokenspool.workers.checkpoints.download import download_snapshot

    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in kind)
    wanted = [f"*[-._]{any_case}{end}.gguf" for end in ("", "-?????-of-?????")]
    if is_file_name := kind.endswith(".gguf"):
        wanted = [f"*{part[1]}-?????-of-{part[3]}.gguf" if (part := PART.fullmatch(kind)) else kind]
    try:
        # An mmproj file is the vision half of a model.
        folder = download_snapshot(
            repo, revision=revision, allow_patterns=wanted, ignore_patterns="*mmproj*"
        )
    except Exception as error:
        raise StartError(f"cannot download {repo}: {first_line(error)}") from error
    files = {file for pattern in wanted for file in Path(folder).rglob(pattern)}
    firsts = sorted({parts_of(file)[0] for file in files if "mmproj" not in file.name})
    if len(firsts) != 1:
        found = f"several: {', '.join(each.name for each in firsts)}" if firsts else "none"
        name = kind if is_file_name else f"like *-{kind}.gguf"
        raise StartError(f"{repo} should have one file named {name}, and has {found}")
    return firsts[0]
