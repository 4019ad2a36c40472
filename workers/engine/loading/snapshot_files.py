"""Where a model's snapshots lie, which `up` asks before it has imported torch."""

from pathlib import Path

from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.digests import digest_parts


def snapshot_path(settings: WorkerSettings, variant: str) -> Path:
    name = digest_parts([ascii(settings.model)])
    return Path(settings.kernel_dir).expanduser() / "snapshots" / f"{name}-{variant}"


def may_have_snapshot(settings: WorkerSettings) -> bool:
    pattern = snapshot_path(settings, "*")
    return any(pattern.parent.glob(pattern.name))
