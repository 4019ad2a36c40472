"""Each Triton kernel against the plain torch one."""

import random
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cuda import layout, pointwise
from tokenspool.workers.engine.kernels.cuda.graphs import DecodeGraphs
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderLayer,
    KvShape,
    Mlp,
    Rope,
    rms_norm,
)
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.kernels.sampling import NO_TOKEN, SamplingParams
from tokenspool.workers.engine.pages import pages_for

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# The random numbers wrap around on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

PLAIN = PlainKernels(CPU, torch.float32)


@pytest.fixture(autouse=True)
def _seed_and_small_grids(monkeypatch, device):
    torch.manual_seed(0)
    if device.type == "cpu":
        # The interpreter runs a grid's programs one by one, the idle ones too.
        monkeypatch.setattr(layout, "MIN_SPARE_PARTS", 4)


def assert_close(ours: Tensor, expected: Tensor) -> None:
    limit = TOLERANCE[ours.dtype]
    torch.testing.assert_close(ours.float().cpu(), expected, atol=limit, rtol=limit)


def scattered(lengths: list[int]) -> tuple[list[list[int]], int]:
    """Each sequence's pages, in no order, and the size of a pool with some to spare."""
    count = sum(map(pages_for, lengths)) + 2
    free = random.Random(0).sample(range(1, count), count - 1)
    return [[free.pop() for _ in range(pages_for(length))] for length in lengths], count


def batch_of(ranges: list[range], pages: list[list[int]]) -> StepBatch:
    return StepBatch(
        Chunk([0] * len(r), r.start, own, True) for r, own in zip(ranges, pages, strict=False)
    )


def compare_attention(device, dtype, shape: KvShape, options: Attention, step: list[range]) -> None:
    pages, count = scattered([each.stop for each in step])
    plain, ours = PLAIN.kv_layer(shape, count), TritonKernels(device, dtype).kv_layer(shape, count)
    ours.keys.fill_(torch.nan)
    ours.values.fill_(torch.nan)

    def inputs(batch: StepBatch) -> list[Tensor]:
        heads = (options.heads, shape.kv_heads, shape.kv_heads)
        sizes = (shape.key_size, shape.key_size, shape.value_size)
        # Heads first and then transposed, as transformers hands them over.
        made = [torch.randn(h, len(batch.slots), s) for h, s in zip(heads, sizes, strict=True)]
        return [x.to(dtype).float().transpose(0, 1) for x in made]

    # The history goes straight into the pool: computing it in the interpreter would take long.
    history = batch_of([range(each.start) for each in step], pages)
    q, k, v = inputs(history)
    history.spans[:] = [span for span in history.spans if span.rows]
    plain.attend(q, k, v, history, options)
    ours.keys[history.slots], ours.values[history.slots] = k.to(ours.keys), v.to(ours.keys)

    batch = batch_of(step, pages)
    qkv = inputs(batch)
    moved = options if options.sinks is None else replace(options, sinks=options.sinks.to(device))
    out = ours.attend(*(x.to(device, dtype) for x in qkv), batch, moved)
    assert_close(out, plain.attend(*qkv, batch, options))
    written = int(ours.keys.isfinite().all(2).all(1).sum())
    assert written == sum(each.stop for each in step)


MIXED = [range(0, 23), range(144, 145), range(60, 71), range(0, 1)]
VARIANTS = {
    "one head each": (KvShape(1, 16, 16), Attention(1, 0.25)),
    "a group of three, of an odd size": (KvShape(2, 24, 24), Attention(6, 0.2)),
    "one KV head for all": (KvShape(1, 16, 16), Attention(20, 0.25)),
    "values narrower than keys": (KvShape(1, 48, 8), Attention(2, 0.15)),
    "a window": (KvShape(1, 16, 16), Attention(2, 0.25, window=9)),
    "a softcap": (KvShape(1, 16, 16), Attention(2, 1.0, softcap=2.0)),
    "sinks": (KvShape(1, 16, 16), Attention(2, 0.25, window=140, sinks=torch.tensor([3.0, -1]))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_matches_for_prompts_chunks_and_decode_tokens_together(device, dtype, variant):
    compare_attention(device, dtype, *VARIANTS[variant], MIXED)


@pytest.mark.parametrize("window", [0, 300])
def test_a_context_split_into_many_parts_gives_the_same_attention(device, window, monkeypatch):
    monkeypatch.setattr(layout, "MIN_SPARE_PARTS", 20)
    step = [range(2300, 2301), range(5, 6)]
    extent, words = layout.lay_out(batch_of(step, scattered([2301, 6])[0]), 1)
    assert layout.Item(*extent.view(words).parts[0].tolist()).parts > 16
    options = Attention(2, 1.0, window)
    compare_attention(device, torch.float32, KvShape(1, 16, 16), options, step)


def test_parts_never_outnumber_the_room_that_a_graph_has_for_them():
    rng = random.Random(0)
    for rows in [1, 2, 63, 64, 65, 256] * 5:
        lengths = [int(2 ** rng.uniform(0, 17)) for _ in range(rows)]
        batch = StepBatch(Chunk([0], n - 1, [0] * pages_for(n), True) for n in lengths)
        extent, words = layout.lay_out(batch, 1, padding=rng.randrange(4))
        work = extent.view(words)
        items = [item for each in work.parts.tolist() if (item := layout.Item(*each)).rows]
        assert sorted(item.first_partial + item.part for item in items) == list(range(len(items)))
        assert len(items) == sum(item.parts for item in items[:rows])
        assert len(work.pages) == sum(map(pages_for, lengths))


@pytest.mark.parametrize("width", [64, 100])
def test_the_norm_adds_the_residual_in_place(device, dtype, width):
    hidden, change, weight = (torch.randn(*s).to(dtype) for s in [(3, width)] * 2 + [(width,)])
    ours = hidden.to(device, copy=True)
    alone = pointwise.add_and_norm(ours, None, weight.to(device), 0.1)
    assert_close(alone, rms_norm(hidden.float(), weight.float(), 0.1))
    added = pointwise.add_and_norm(
        ours, pointwise.Change(change.to(device)), weight.to(device), 0.1
    )
    assert_close(ours, hidden.float() + change.float())
    assert_close(added, rms_norm(hidden.float() + change.float(), weight.float(), 0.1))


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.GELU_TANH])
def test_a_gated_linear_matches(device, dtype, activation):
    weight, bias, x = torch.randn(2 * 1100, 8) / 3, torch.randn(2 * 1100), torch.randn(3, 8)
    ours = TritonKernels(device, dtype).linear(weight, bias, activation)(x.to(device, dtype))
    assert_close(ours, PLAIN.linear(weight, bias, activation)(x))


# A layer's part of 14 frequencies, its optional norms, and its residual scale.
HEAD_NORMS, OUTPUT_NORMS = ["query_norm", "key_norm"], ["attention_output_norm", "mlp_output_norm"]
LAYERS = {
    "llama": (range(12), [], 1.0),
    "head norms": (range(12), HEAD_NORMS, 1.0),
    "everything": (range(3, 12), HEAD_NORMS + OUTPUT_NORMS, 0.6),
    "no rope": (range(0), [], 0.6),
}


class Stack:
    """One random layer on some kernels: 6 heads over 2, of size 24."""

    def __init__(self, kernels, variant: str, pages: int):
        rope, norms, scale = LAYERS[variant]
        random = torch.Generator().manual_seed(1)

        def linear(outputs: int, inputs: int, activation=Activation.NONE):
            weight = torch.randn(outputs, inputs, generator=random) * inputs**-0.5
            return kernels.linear(weight, None, activation)

        def norm(size: int) -> Tensor:
            return (torch.rand(size, generator=random) + 0.5).to(kernels.device, kernels.dtype)

        shape = KvShape(2, 24, 24)
        linears = (
            linear(240, 40),
            linear(40, 144),
            linear(96, 40, Activation.SILU),
            linear(40, 48),
        )
        more = {name: norm(24 if name in HEAD_NORMS else 40) for name in norms}
        vectors = (norm(40).float(), norm(40), None, None)  # Gemma's are float32 in any model
        layer = DecoderLayer(
            *linears[:2], Mlp(*linears[2:]), *vectors, shape, Attention(6, 0.2), rope
        )
        layer = replace(layer, residual_scale=scale, **more)
        self.kernels, self.kv = kernels, kernels.kv_layer(shape, pages)
        self._run = kernels.decoder_layers(
            Rope(torch.logspace(0, -2, 14), torch.ones(14)), [layer], [self.kv], 1e-2
        )

    def __call__(self, hidden: Tensor, batch: StepBatch) -> Tensor:
        device = self.kernels.device
        return self._run(hidden.to(device, self.kernels.dtype), batch)[: len(hidden)]


@pytest.mark.parametrize("variant", LAYERS)
def test_a_layer_with_fused_rope_and_kv_write_matches(device, dtype, variant):
    pages, count = scattered([4, 2])
    plain, ours = (Stack(k, variant, count) for k in (PLAIN, TritonKernels(device, dtype)))
    for step in ([range(3)], [range(3, 4), range(1)]):
        batch = batch_of(step, pages)
        hidden = torch.randn(len(batch.slots), 40)
        assert_close(ours(hidden, batch), plain(hidden, batch))


@pytest.mark.parametrize("variant", ["everything", "no rope"])
def test_replay_from_padded_buffers_matches_and_writes_no_other_slot(device, recorder, variant):
    pages, count = scattered([4] * 4)
    plain = Stack(PLAIN, variant, count)
    ours = Stack(TritonKernels(device, torch.float32, recorder), variant, count)
    ours.kv.keys.zero_()
    ours.kv.values.zero_()
    written = 0
    for position, rows in enumerate([4, 3, 1]):
        batch = batch_of([range(position, position + 1)] * rows, pages)
        hidden = torch.randn(rows, 40)
        hidden[3:] = torch.nan  # what the padding row of the next step is left with
        live = slice(3)
        assert_close(ours(hidden, batch)[live], plain(hidden, batch)[live])
        written += rows
        for pool in (ours.kv.keys, ours.kv.values):
            assert int((pool != 0).flatten(1).any(1).sum()) == written
    assert recorder.replays == 3


def test_recording_writes_no_page(device):
    seen = []
    like = torch.zeros(8, device=device)
    DecodeGraphs(lambda *args: seen.append(args[1][0]), lambda run: run(), like, 4, max_rows=5)
    assert [work.decode_rows for work in seen] == [8, 4, 2, 1]
    assert seen[-1].slots.tolist() == [layout.NO_SLOT]
    assert not seen[-1].parts.any()


def test_a_batch_that_no_graph_fits_is_left_to_the_caller(monkeypatch):
    monkeypatch.setattr("tokenspool.workers.engine.kernels.cuda.graphs.LAYOUT_WORDS", 600)
    graphs = DecodeGraphs(lambda *_: None, lambda run: run, torch.zeros(8), 4, max_rows=2)

    def fits(step: list[range]) -> bool:
        batch = batch_of(step, scattered([each.stop for each in step])[0])
        rows = len(batch.slots)
        return graphs.run(torch.zeros(rows, 8), batch, *torch.zeros(2, rows, 4)) is not None

    assert fits([range(1)] * 2)
    assert not fits([range(1)] * 3)
    assert not fits([range(2)])
    assert not fits([range(10_000, 10_001)])


@pytest.mark.parametrize("size", [5, 700, 20_000])
def test_a_sample_picks_the_plain_kernels_token_for_the_same_key(device, size):
    ways = [(0.0, 1.0, 0.0), (1.0, 1.0, 0.0), (1.3, 0.3, 0.0), (2.0, 0.9, 0.05), (1.0, 1e-9, 0.0)]
    params = [
        SamplingParams(*way, seed=2**64 - size, index=row) for row, way in enumerate(ways * 2)
    ]
    logits = torch.randn(len(params), size) * (2 if size > 100 else 0.3)
    logits[:, 1::3] = -torch.inf
    expected = PLAIN.sample(logits, params)
    assert expected != logits.argmax(1).tolist()
    assert TritonKernels(device, torch.float32).sample(logits.to(device), params) == expected


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_hold_no_distribution_sample_no_token(device, temperature):
    logits = torch.zeros(4, 300)
    logits[0, 299], logits[1, 7], logits[2], logits[3, 280] = torch.nan, torch.inf, -torch.inf, 99
    params = [SamplingParams(temperature, 0.5, 0.0, 3)] * 4
    tokens = TritonKernels(device, torch.float32).sample(logits.to(device), params)
    assert tokens == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 280]


def test_a_greedy_tie_goes_to_the_first_token(device):
    logits = torch.zeros(1, 20_000, device=device)
    logits[0, [9000, 8300, 16_400]] = 1
    assert TritonKernels(device, torch.float32).sample(logits, [SamplingParams()]) == [8300]


@pytest.mark.parametrize("k", [1, 3, 40, 8200])
def test_top_k_keeps_the_plain_kernels_tokens_also_in_one_lane_and_in_a_tie(device, k):
    logits = torch.randn(4, 20_000) - 2
    logits[1, 5::8192], logits[2] = torch.tensor([9.0, 8, 7]), logits[2].round()
    logits[3, 2:] = -torch.inf
    params = [SamplingParams(50.0, 1.0, 0.0, k, k, row) for row in range(4)]
    expected = PLAIN.sample(logits, params)
    assert expected != PLAIN.sample(logits, [SamplingParams(50, 1, 0, 0, k, n) for n in range(4)])
    assert TritonKernels(device, torch.float32).sample(logits.to(device), params) == expected
