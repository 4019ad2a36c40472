"""A sweep's findings as text, JSON and one self-contained page."""

import json
import shlex
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from tokenspool.commands.server.sweep.plots import draw_plots
from tokenspool.commands.server.sweep.results import Budget, Trial

COLUMNS = ("workers x slots", "tokens/s", "first token p50/p95", "per token p50/p95", "peak memory")
STYLE = (
    "body{font:15px/1.5 sans-serif;max-width:54rem;margin:2rem auto;padding:0 1rem;color:#1f2933}"
    "table{border-collapse:collapse;width:100%}td,th{padding:.3rem .6rem;text-align:left;"
    "border-bottom:1px solid #d9dee3}pre{background:#f3f5f7;padding:.8rem;white-space:pre-wrap}"
)


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    options: list[str]  # that every deployment got
    load: str
    budget: Budget
    trials: list[Trial]

    @property
    def best(self) -> Trial | None:
        """The trial with the highest throughput within the budget."""
        rates = {
            t: m.tokens_per_s for t in self.trials if (m := t.measured) and self.budget.allows(m)
        }
        return max(rates, key=rates.__getitem__, default=None)

    @property
    def command(self) -> str | None:
        devices = self.best and ["--devices", self.best.arrangement.devices(self.device)]
        return shlex.join(["tokenspool", "up", *self.options, *devices]) if devices else None

    @property
    def verdict(self) -> str:
        if self.best:
            return f"Recommended: {self.best.arrangement}, the fastest within {self.budget} (p95)."
        if any(trial.measured for trial in self.trials):
            return f"No arrangement stays within {self.budget} (p95). Try fewer slots or clients."
        return "No arrangement could be measured."

    def as_json(self) -> str:
        best = self.best and _describe(self.best) | {"command": self.command}
        about = {"model": self.model, "device": self.device, "load": self.load}
        results = [_describe(trial) for trial in self.trials]
        found = {"budget": asdict(self.budget), "results": results, "recommended": best}
        return json.dumps(about | found, indent=2)

    def as_text(self) -> str:
        rows = [
            "".join(f"{c:<22}" for c in row).rstrip() for row in [COLUMNS, *map(cells, self.trials)]
        ]
        return "\n".join([*rows, "", self.verdict, *([f"\n  {self.command}"] if self.best else [])])

    def as_html(self) -> str:
        head = "".join(f"<th>{column}</th>" for column in COLUMNS)
        rows = "".join(f"<tr>{_html_cells(trial)}</tr>\n" for trial in self.trials)
        device = "the CPU" if self.device == "cpu" else f"GPU {self.device}"
        title = escape(f"Sweep of {self.model} on {device}")
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n"
            f"<p>{escape(self.load)} Each worker holds one copy of the weights.</p>\n"
            f"<p><strong>{self.verdict}</strong></p>\n"
            + (f"<pre>{escape(self.command)}</pre>\n" if self.command else "")
            + f"{draw_plots(self.trials, self.budget, self.best)}"
            f"<table><tr>{head}</tr>\n{rows}</table></html>\n"
        )


def cells(trial: Trial) -> tuple[str, ...]:
    if not (m := trial.measured):
        return str(trial.arrangement), f"did not run: {trial.error}"
    return (
        str(trial.arrangement),
        f"{m.tokens_per_s:,.1f}",
        f"{m.first_token_p50_ms:,.0f} / {m.first_token_p95_ms:,.0f} ms",
        f"{m.gap_p50_ms:,.1f} / {m.gap_p95_ms:,.1f} ms",
        f"{m.peak_memory_bytes / 1e6:,.0f} MB",
    )


def _html_cells(trial: Trial) -> str:
    name, *rest = map(escape, cells(trial))
    span = (len(COLUMNS) - 1) // len(rest)
    return f"<td>{name}</td>" + "".join(f'<td colspan="{span}">{cell}</td>' for cell in rest)


def _describe(trial: Trial) -> dict[str, Any]:
    figures = asdict(trial.measured) if trial.measured else {}
    return {**trial.arrangement._asdict(), **figures, "error": trial.error}
