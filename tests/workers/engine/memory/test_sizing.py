"""What a worker gives its KV pool, and what it refuses."""

import time
from dataclasses import replace

import psutil
import pytest
import torch

from tests.workers.engine.rig import CPU
from tokenspool.errors import StartError
from tokenspool.workers.engine.loading.loader import Shard
from tokenspool.workers.engine.memory import devices
from tokenspool.workers.engine.memory import host as host_memory
from tokenspool.workers.engine.memory.budget import GIB, MIB, KvCost, default_step_tokens, slots_for
from tokenspool.workers.engine.memory.sizing import size_engine

DEFAULTS = {"memory_fraction": 0.9, "kv_tokens": None, "concurrency": None, "step_tokens": None}
KV = 2**16  # bytes a token
FULL = KvCost(KV)


class FixedMeter:
    """A device on which this process holds 300 MiB, and 100 MiB more in a step."""

    def __init__(self, total: int, others: int = 0):
        self.total = lambda: total
        self.free = lambda: total - others - 300 * MIB
        self.held = lambda: 300 * MIB

    def peak(self, work):
        work()
        return 400 * MIB


@pytest.fixture
def size(rig, monkeypatch):
    """Sizes the tiny model as if it had 200 MiB of weights a device and a large KV."""

    def size_on(*meters, context=8192, kv=FULL, draft=None, **options):
        shards = tuple(Shard(torch.device("cpu", i), 200 * MIB, kv) for i in range(len(meters)))
        monkeypatch.setattr(devices, "meter_for", lambda device: meters[device.index])
        loaded = replace(rig.loaded, context_length=context, shards=shards, draft=draft)
        return size_engine(loaded, **DEFAULTS | options)

    return size_on


def test_the_pool_takes_what_is_left_of_the_fraction(size):
    sizing = size(FixedMeter(2 * GIB), memory_fraction=0.5)
    (split,) = sizing.splits
    assert (split.weights, split.overhead) == (200 * MIB, 100 * MIB)
    assert split.step_peak == 100 * MIB - 16 * MIB, "less the measured step's own pages"
    assert sizing.kv_bytes == split.budget - 384 * MIB == 640 * MIB
    assert sizing.describe().startswith("10 slots, 10,240 KV tokens, 256 tokens a step")


@pytest.mark.parametrize(
    ("options", "kv_tokens"),
    [({}, 2 * GIB // KV), ({"concurrency": 2}, 2 * 8192), ({"context": 100_000}, 100_000)],
)
def test_on_a_cpu_the_pool_stops_at_what_is_useful(size, options, kv_tokens):
    assert size(FixedMeter(64 * GIB), **options).kv_tokens == kv_tokens


@pytest.mark.parametrize(("memory", "slots"), [(64 * GIB, 16), (12 * GIB, 10), (4 * GIB, 4)])
def test_a_large_kv_keeps_a_cpus_slots_open_within_half_of_the_room(size, memory, slots):
    sizing = size(FixedMeter(memory), kv=KvCost(MIB // 2), context=2048)
    assert sizing.concurrency == slots
    assert sizing.kv_bytes <= max(2 * GIB, min(8 * GIB, sizing.splits[0].budget / 2))


def test_what_a_draft_model_keeps_from_a_pass_counts_in_the_largest_step(size):
    class GraphKeeper:
        def allocate(self, pages):
            self.kept = 0

        def forward(self, batch):
            self.kept = 50 * MIB

    meter, draft = FixedMeter(2 * GIB), GraphKeeper()
    alone = size(meter).splits[0].step_peak
    meter.peak = lambda work: FixedMeter.peak(meter, work) + draft.kept
    assert size(meter, draft=draft).splits[0].step_peak == alone + 50 * MIB
    assert not draft.kept


def test_a_small_pool_shortens_the_context_and_has_few_slots(size):
    sizing = size(FixedMeter(64 * GIB), kv_tokens=2500)
    assert (sizing.kv_tokens, sizing.context_length, sizing.concurrency) == (2500, 2500, 2)


def test_a_second_worker_within_its_own_share_changes_nothing(size):
    alone = size(FixedMeter(2 * GIB), memory_fraction=0.45)
    assert size(FixedMeter(2 * GIB, others=int(0.9 * GIB)), memory_fraction=0.45) == alone


def test_memory_that_others_hold_is_not_counted_on(size):
    sizing = size(FixedMeter(2 * GIB, others=GIB))
    assert sizing.splits[0].budget == GIB
    assert "all that other processes leave" in sizing.describe()


def test_on_a_crowded_gpu_a_margin_stays_free(size, monkeypatch):
    total, free, reserved = 4 * GIB, 2 * GIB, 200 * MIB
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: reserved + 100 * MIB)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    sizing = size(devices.CudaMeter(torch.device("cuda:0")))
    assert free - sizing.kv_bytes - sizing.splits[0].step_peak == 512 * MIB


# As in Gemma 3, most layers have a window.
WINDOWED = KvCost(KV // 8, KV * 7 // 8, 512)


def test_windowed_layers_get_a_window_for_each_slot_and_the_others_the_rest(size):
    options = {"memory_fraction": 0.5, "concurrency": 8}
    full, windowed = (size(FixedMeter(2 * GIB), kv=kv, **options) for kv in (FULL, WINDOWED))
    assert windowed.window_tokens == 8 * (512 + 16) + 256
    assert windowed.kv_tokens > 3 * full.kv_tokens
    assert windowed.kv_bytes <= full.kv_bytes
    assert "KV tokens (4,480 in windowed layers)" in windowed.describe()


def test_a_context_that_is_asked_for_takes_memory_from_the_windows(size):
    options = {"memory_fraction": 0.5, "context": 65_536, "kv": WINDOWED}
    usual = size(FixedMeter(2 * GIB), **options)
    asked = size(FixedMeter(2 * GIB), min_context=65_536, **options)
    assert usual.context_length < asked.context_length == 65_536
    assert 1 <= asked.concurrency == asked.window_tokens // 528 < usual.concurrency
    assert max(usual.kv_bytes, asked.kv_bytes) <= 640 * MIB


def test_where_every_layer_has_a_window_the_context_costs_nothing(size):
    sizing = size(FixedMeter(GIB), context=10**6, kv=KvCost(0, KV, 512))
    assert sizing.context_length == 10**6
    assert sizing.kv_bytes < GIB


def test_a_window_that_no_job_outgrows_changes_nothing(size):
    wide = size(FixedMeter(GIB), context=512, kv=WINDOWED)
    assert wide.describe() == size(FixedMeter(GIB), context=512).describe()


def test_the_tightest_device_bounds_the_pool_of_a_spread_model(size):
    small = size(FixedMeter(GIB))
    spread = size(FixedMeter(8 * GIB), FixedMeter(GIB))
    assert (spread.kv_tokens, spread.kv_bytes) == (small.kv_tokens, 2 * small.kv_bytes)


def test_a_pool_that_cannot_fit_is_refused_with_a_size_that_can(size):
    meter = FixedMeter(GIB)
    with pytest.raises(StartError, match=r"50,000 tokens.*200 MiB.*3\.05 GiB.*922 MiB") as refusal:
        size(meter, kv_tokens=50_000, concurrency=4)
    line = str(refusal.value)
    assert "\n" not in line
    for option in ("--memory-fraction", "--concurrency", "--step-tokens", "--dtype"):
        assert option in line
    suggested = int(line.split("--kv-tokens ")[1].split(",")[0])
    assert size(meter, kv_tokens=suggested, concurrency=4).kv_tokens == suggested


def test_no_room_for_any_pool_is_refused(size):
    with pytest.raises(StartError, match="room for 0 tokens"):
        size(FixedMeter(400 * MIB))


def test_a_step_that_runs_out_of_memory_is_refused(size, rig, monkeypatch):
    monkeypatch.setattr(rig.model, "forward", lambda batch: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(StartError, match=r"step of 256 tokens for 16 slots.*--step-tokens"):
        size(FixedMeter(GIB))


def test_defaults_follow_the_device_and_the_model():
    assert default_step_tokens(10**8, 16, on_gpu=False) == 256
    assert default_step_tokens(2 * 10**9, 16, on_gpu=False) == 64
    assert default_step_tokens(2 * 10**9, 100, on_gpu=False) == 116
    assert default_step_tokens(8 * 10**9, 256, on_gpu=True) == 2048
    assert [slots_for(10**6, 8192, on_gpu) for on_gpu in (False, True)] == [16, 256]


@pytest.mark.parametrize("options", [{}, {"step_tokens": 3}, {"step_tokens": 90, "kv_tokens": 20}])
def test_the_measured_step_is_as_large_as_a_real_one_and_within_the_context(
    rig_of, monkeypatch, options
):
    rig, batches = rig_of("gpt2"), []
    forward = rig.model.forward
    monkeypatch.setattr(rig.model, "forward", lambda batch: batches.append(batch) or forward(batch))
    sizing = size_engine(rig.loaded, **DEFAULTS | options)
    (batch,) = batches
    assert len(batch.tokens) == sizing.step_tokens
    assert len(batch.logit_rows) >= min(sizing.concurrency, sizing.step_tokens)
    assert batch.positions.max() < sizing.context_length


def test_a_peak_that_is_over_before_the_work_ends_is_seen():
    def work():
        block = torch.ones(100 * MIB, dtype=torch.uint8)
        time.sleep(0.1)  # a step takes this long too
        del block

    meter = devices.meter_for(CPU)
    peak = meter.peak(work)
    assert peak - meter.held() == pytest.approx(100 * MIB, rel=0.1)


def test_a_pool_is_resident_only_once_touched(rig):
    before = host_memory.HostMeter().held()
    rig.engine(kv_tokens=GIB // rig.loaded.kv.per_token)
    assert host_memory.HostMeter().held() - before < 50 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": 5 * MIB}, 5 * MIB),
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": 7 * MIB}, 7 * MIB),
        ("3:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 9 * MIB}, 9 * MIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        (None, {}, None),
    ],
    ids=["v2", "v2 with a parent's limit", "v1 in a container", "v1 with no limit", "no cgroups"],
)
def test_a_containers_limit_bounds_the_memory(tmp_path, membership, files, limit):
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.memory_limit(tmp_path) == (limit or psutil.virtual_memory().total)
