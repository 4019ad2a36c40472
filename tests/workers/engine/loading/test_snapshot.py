"""A worker that starts from a snapshot is the same worker, and uses none that is stale."""

import io
import pickle
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model
from tests.workers.engine.rig import KERNEL_DIR
from tests.workers.engine.test_source_start import _no_collection, generate  # noqa: F401
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.engine.loading import opening, snapshot
from tokenspool.workers.engine.loading.snapshot_files import may_have_snapshot
from tokenspool.workers.engine.memory.host import HostMeter
from tokenspool.workers.engine.source import BuiltinSource


class Cache:
    def __init__(self, folder, monkeypatch):
        self.folder, self.loads, self._writers = folder, 0, []
        load, save = opening.load_from, snapshot.Snapshot.save

        def counted(*arguments):
            self.loads += 1
            return load(*arguments)

        monkeypatch.setattr(opening, "load_from", counted)
        monkeypatch.setattr(
            snapshot.Snapshot, "save", lambda *own: self._writers.append(save(*own))
        )

    def start(self, files, **options):
        settings = {"threads": 1, "kv_tokens": 256, "kernel_dir": str(self.folder)} | options
        source = BuiltinSource(files, WorkerSettings(model=str(files), device="cpu", **settings))
        for writer in filter(None, self._writers):
            writer.join()
        return source

    @property
    def files(self):
        return sorted(self.folder.glob("snapshots/*-*"), key=lambda each: each.stat().st_mtime)


@pytest.fixture
def cache(rig, tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    for library in KERNEL_DIR.glob("*.so"):
        (folder / library.name).symlink_to(library)
    monkeypatch.setattr(snapshot, "MIN_WEIGHTS_BYTES", 0)
    monkeypatch.setattr(snapshot, "MIN_FREE_DISK_BYTES", 0)
    monkeypatch.setattr(snapshot, "PIECE_BYTES", 50_000)
    monkeypatch.setattr(threading, "Timer", lambda *_: SimpleNamespace(start=lambda: None))
    return Cache(folder, monkeypatch)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen2_moe", "int4", "GGUF"])
def test_the_second_start_loads_nothing_and_gives_the_same_worker(
    cache, checkpoint, tmp_path, kind
):
    files, options = (
        checkpoint(kind) if kind.islower() and kind != "int4" else save_tiny_model(tmp_path / "m"),
        {},
    )
    if kind == "GGUF":
        files = save_as_gguf(files, tmp_path / "model.gguf", lambda name: "Q4_0")
    if kind == "int4":
        options = {"quantize": kind}
    first, second = (cache.start(files, name=name, **options) for name in ("first", "second"))
    assert (cache.loads, second.model.name.id) == (1, "second")
    assert (second.model.identity, second.report()) == (first.model.identity, first.report())
    assert generate(second) == generate(first)


@pytest.mark.parametrize(
    "change", ["weights", "a new file", "a named template", "an option", "our code"]
)
def test_any_change_loads_the_model_from_its_own_files(cache, tmp_path, monkeypatch, change):
    files, options = save_tiny_model(tmp_path / "model"), {}
    before = cache.start(files)
    if change == "weights":
        save_tiny_model(files, seed=1)
    elif change == "a new file":
        (files / "chat_template.jinja").write_text("{{ messages }}")
    elif change == "a named template":
        (files / "additional_chat_templates").mkdir()
        (files / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    elif change == "an option":
        options = {"dtype": "bfloat16"}
    else:
        monkeypatch.setattr(snapshot, "SOURCES", snapshot.SOURCES[:1])
    after = cache.start(files, **options)
    assert (cache.loads, len(cache.files)) == (2, 1 + len(options))
    assert (after.model == before.model) == (change in ("an option", "our code"))
    assert cache.start(files, **options).model == after.model
    assert cache.loads == 2


@pytest.mark.parametrize("damage", ["cut short", "other weights", "no pickle"])
def test_a_spoiled_snapshot_is_named_passed_over_and_replaced(cache, tiny_model, caplog, damage):
    expected = generate(cache.start(tiny_model))
    content = cache.files[0].read_bytes()
    spoiled = {"cut short": content[:-99], "other weights": content[:-9999] + bytes(9999)}
    cache.files[0].write_bytes(spoiled.get(damage, b"nothing"))
    assert generate(cache.start(tiny_model)) == expected
    assert f"The snapshot {cache.files[0]} is not used" in caplog.text
    assert (generate(cache.start(tiny_model)), cache.loads) == (expected, 2)


def test_the_snapshot_that_was_used_longest_ago_makes_room(cache, tiny_model, tmp_path):
    models = [shutil.copytree(tiny_model, tmp_path / name) for name in "abc"]
    cache.start(models[0])
    space = cache.files[0].stat().st_size * 5 // 2
    for n, loads in (1, 2), (0, 2), (2, 3), (0, 3), (1, 4):
        cache.start(models[n], snapshot_space=space)
        assert (cache.loads, len(cache.files)) == (loads, 2)


def test_none_is_deleted_for_one_that_the_disk_cannot_take(
    cache, tiny_model, tmp_path, monkeypatch
):
    cache.start(tiny_model)
    [first] = cache.files
    monkeypatch.setattr(snapshot, "MIN_FREE_DISK_BYTES", 2**62)
    cache.start(shutil.copytree(tiny_model, tmp_path / "b"), snapshot_space=first.stat().st_size)
    assert cache.files == [first]


def test_weights_that_are_copied_into_huge_pages_are_never_held_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_bytes_mapped_in_huge_pages", lambda: 0)
    weights, pickler = torch.arange(2**24), snapshot._Pickler(head := io.BytesIO())
    pickler.dump(weights)
    padded = head.getvalue().ljust(snapshot.HUGE_PAGE_BYTES, b"\0")
    (path := tmp_path / "snapshot").write_bytes(padded + weights.numpy().tobytes())
    read, before = [], HostMeter().held()
    with path.open("rb") as file:
        peak = HostMeter().peak(lambda: read.append(snapshot._read(file, pickler.size, None)))
    assert read[0].equal(weights)
    assert peak - before < 1.5 * weights.nbytes


@pytest.mark.parametrize("lack", ["space", "disk", "a folder", "native kernels"])
def test_a_worker_serves_where_it_can_keep_none(cache, tiny_model, monkeypatch, lack):
    options = {"space": {"snapshot_space": 0}, "native kernels": {"kernels": "plain"}}.get(lack, {})
    if lack == "disk":
        monkeypatch.setattr(snapshot, "MIN_FREE_DISK_BYTES", 2**62)
    if lack == "a folder":
        (cache.folder / "snapshots").touch()
    assert generate(cache.start(tiny_model, **options))
    assert not cache.files


@pytest.mark.slow
def test_a_start_from_a_snapshot_imports_none_of_transformers_models(cache, tiny_model):
    settings = WorkerSettings(model=str(tiny_model), kernel_dir=str(cache.folder), device="cpu")
    assert not may_have_snapshot(settings)
    cache.start(tiny_model)
    assert may_have_snapshot(settings)
    program = f"""
import pathlib, pickle, sys
from tokenspool.workers.engine.source import BuiltinSource
import tokenspool.workers.pooling.loading
BuiltinSource(pathlib.Path({settings.model!r}), pickle.loads({pickle.dumps(settings)!r}))
sys.exit("transformers.modeling_utils" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
