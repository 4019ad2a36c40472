"""Write docs/reference/configuration.md from the options that the commands declare."""

from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from tokenspool.commands.server.up.settings import (
    JoinSettings,
    OnDemandSettings,
    ShareSettings,
    UpSettings,
)
from tokenspool.options import variable
from tokenspool.tasks.config.settings import ApiSettings, ServingSettings, WorkerSettings

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/configuration.md"
INTRODUCTION = """\
<!-- `make docs` writes this page from the settings. Edit those, not this. -->

# Configuration

Every setting is an option and an environment variable, and the option wins. An empty variable
counts as unset. Give passwords and keys as variables, since other users can read a command line.

```sh
TOKENSPOOL_MAX_QUEUED=500 tokenspool up --port 8001
```

A switch's variable is `true` or `false`. An option marked `...` may be repeated, or hold several
values with commas between them. A `TIME` is seconds, or has units: `500ms`, `90s`, `1h30m`, `30d`,
`2w`. A `SIZE` is bytes, or has units: `2GB` counts in thousands, and `2GiB` or `2G` in 1024s.
`tokenspool up` takes every setting on this page but `--join`. The other
commands list their options with `--help`. Models are downloaded by the Hugging Face client, which
reads `HF_TOKEN` and `HF_HOME`.
"""
SECTIONS: dict[str, Any] = {
    "Every process": ServingSettings,
    "The API": ApiSettings,
    "A worker": WorkerSettings,
    "`up`": UpSettings,
    "`up` and `worker --on-demand`": OnDemandSettings,
    "`up` and `gateway`": ShareSettings,
    "`worker` and `health`": JoinSettings,
}


def render() -> str:
    lines, shown = [INTRODUCTION], set()
    for title, kind in SECTIONS.items():
        lines += [f"## {title}\n", "| Option | Variable | Default | Meaning |", "|---|---|---|---|"]
        lines += [*(_row(each) for each in fields(kind) if each.name not in shown), ""]
        shown |= {each.name for each in fields(kind)}
    return "\n".join(lines)


def _row(setting: Field[Any]) -> str:
    how, default = setting.metadata, setting.default
    meaning, _, described = how["help"].partition(" (default: ")
    usage = f"--{setting.name.replace('_', '-')}"
    if default is not False:
        usage += f" {'|'.join(how['choices'] or ()) or how['metavar'] or setting.name.upper()}"
        usage += " ..." if default == () else ""
    if default is False:
        described = "off"
    elif default not in (None, "", ()):
        described = f"`{default}`"
    cells = [f"`{usage}`", f"`{variable(setting.name)}`", described.removesuffix(")"), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(render())
