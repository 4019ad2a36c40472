"""Each Triton kernel against the plain torch one."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import Tensor

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cuda import attention, layout, pointwise, products
from tokenspool.workers.engine.kernels.cuda.graphs import Graphs
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.cuda.products import Product
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderLayer,
    KvShape,
    Mixture,
    Mlp,
    Rope,
    rms_norm,
)
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.kernels.sampling import NO_TOKEN, SamplingParams
from tokenspool.workers.engine.pages import pages_for

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# The random numbers wrap around on purpose, and rows of padding compute on anything.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PLAIN = PlainKernels(CPU, torch.float32)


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


MIXED = [range(100, 135), range(144, 145), range(125, 131), range(0, 1)]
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
@pytest.mark.slow
def test_attention_matches_for_prompts_drafts_and_decode_tokens_together(
    device, dtype, variant, monkeypatch
):
    monkeypatch.setattr(attention, "CHUNK_KEYS", 128)
    compare_attention(device, dtype, *VARIANTS[variant], MIXED)


@pytest.mark.parametrize("variant", ["a group of three, of an odd size", "everything"])
@pytest.mark.slow
def test_a_row_gets_the_same_bits_in_a_prompt_alone_in_a_draft_and_behind_a_shared_prefix(
    device, dtype, variant, monkeypatch
):
    on_gpu = device.type == "cuda"
    if not on_gpu:
        monkeypatch.setattr(attention, "CHUNK_KEYS", 128)
    length, rows, sinks = 2208 if on_gpu else 368, 40, torch.randn(4, device=device)
    everything = KvShape(1, 128, 128), Attention(4, 0.1, length * 2 // 3, 5.0, sinks)
    shape, options = VARIANTS.get(variant, everything)
    count, first = pages_for(length), length - rows
    kv = TritonKernels(device, dtype).kv_layer(shape, 2 * count)
    for pool in kv.keys, kv.values:
        pool[length:] = pool[:length].normal_()
    q = torch.randn(length, options.heads, shape.key_size).to(device, dtype)

    def attend(*spans):
        """Each span is a start, a stop, and how many pages it takes from the first copy."""
        tables = [[*range(common), *range(count + common, 2 * count)] for *_, common in spans]
        batch = batch_of([range(*span[:2]) for span in spans], tables)
        at = batch.positions
        return at - first, kv.attend(q[at], kv.keys[at], kv.values[at], batch, options)

    _, expected = attend((first, length, count))
    crowd = [(length - n - 1, length - n, count - 3 - n % 2 * 9) for n in range(5)]
    steps = [[(length - 1, length, 0)], [(first, first + 17, 0)], [*crowd, (first, first + 3, 5)]]
    for room, step in [*((4096, step) for step in steps), (0, steps[-1])]:
        monkeypatch.setattr(layout, "MAX_PARTIALS", room)
        places, ours = attend(*step)
        assert torch.equal(ours, expected[places]), (room, step)


@pytest.mark.parametrize("width", [64, 100])
def test_the_norm_adds_the_residual_in_place(device, dtype, width):
    hidden, change, weight = (torch.randn(*s).to(dtype) for s in [(3, width)] * 2 + [(width,)])
    ours = hidden.to(device, copy=True)
    alone = pointwise.add_and_norm(ours, None, weight.to(device), 0.1, dtype).values
    assert_close(alone, rms_norm(hidden.float(), weight.float(), 0.1))
    added = pointwise.add_and_norm(
        ours, pointwise.Change(Product(change.to(device))), weight.to(device), 0.1, dtype
    ).values
    assert_close(ours, hidden.float() + change.float())
    assert_close(added, rms_norm(hidden.float() + change.float(), weight.float(), 0.1))


@pytest.mark.parametrize("activation", Activation)
def test_a_linear_layer_matches(device, dtype, activation):
    weight, bias, x = torch.randn(2 * 1100, 8) / 3, torch.randn(2 * 1100), torch.randn(3, 8)
    ours = TritonKernels(device, dtype).linear(weight, bias, activation)(x.to(device, dtype))
    assert_close(ours, PLAIN.linear(weight, bias, activation)(x))


@pytest.mark.parametrize("shape", [(1, 7), (70, 300)])
def test_triton_takes_over_a_product_whose_bits_depend_on_its_rows(
    device, dtype, shape, monkeypatch
):
    weight, bias, x = torch.randn(shape) / 20, torch.randn(shape[0]), torch.randn(150, shape[1])
    monkeypatch.setattr(torch, "mm", lambda x, weight: x @ weight + len(x) / 100)
    ours = TritonKernels(device, dtype).linear(weight, bias)
    together = ours(x.to(device, dtype))
    assert_close(together, PLAIN.linear(weight, bias, Activation.NONE)(x))
    for rows in (1, 33, 70):
        assert torch.equal(ours(x[-rows:].to(device, dtype)), together[-rows:])


def test_rows_are_padded_only_to_sizes_that_were_tried_and_that_the_warm_up_meets(monkeypatch):
    monkeypatch.undo()
    for rows in range(1, 5000):
        size = products.padded(rows)
        assert rows <= size <= max(32, rows * 3 // 2)
        for most in products.SIZES[-1], products.MAX_WIDE_ROWS:
            assert (size % most or most) in products.SIZES
    assert all(large * 9 // 10 > small for small, large in pairwise(products.SIZES))


def in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1) / 448
    return (x / scales[:, None]).to(products.FP8), scales


@pytest.mark.parametrize("has_cublas", [True, False])
def test_an_fp8_layer_rounds_each_row_of_inputs_by_its_own_scale(device, has_cublas, monkeypatch):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(products.Products, "_try_cublas", lambda *_: has_cublas)
    # These are FP8's own values, so that no rounding can fall otherwise.
    codes, scales = in_fp8(torch.randn(96, 160) * torch.rand(96, 1) / 8)
    x = in_fp8(torch.randn(3, 160))[0].float() * 2.0 ** torch.tensor([[-14], [-8], [-6]])
    bias, dtype = torch.randn(96), torch.bfloat16 if device.type == "cuda" else torch.float32
    ours = TritonKernels(device, dtype).fp8_linear(codes, scales, bias, Activation.SILU)
    plain = PLAIN.linear(codes.float() * scales[:, None], bias, Activation.SILU)
    assert_close(ours(x.to(device, dtype)), plain(x))


# A layer's part of 14 frequencies, its optional norms, and its residual scale.
HEAD_NORMS, OUTPUT_NORMS = ["query_norm", "key_norm"], ["attention_output_norm", "mlp_output_norm"]
LAYERS = {
    "llama": (range(12), [], 1.0),
    "head norms": (range(12), HEAD_NORMS, 1.0),
    "everything": (range(3, 12), HEAD_NORMS + OUTPUT_NORMS, 0.6),
    "no rope": (range(0), [], 0.6),
    "experts, and one norm for all heads": (range(10), HEAD_NORMS, 0.6),
    "experts, with a shared one": (range(12), [], 1.0),
}


class Stack:
    """One random layer on some kernels: 6 heads over 2, of size 24."""

    def __init__(self, kernels, variant: str, pages: int, fp8: bool = False):
        rope, norms, scale = LAYERS[variant]
        random = torch.Generator().manual_seed(1)

        def linear(outputs: int, inputs: int, activation=Activation.NONE, fp8=fp8):
            weight = torch.randn(outputs, inputs, generator=random) * inputs**-0.5
            bias = weight[:, 0] if "llama" not in variant else None
            if fp8:
                return kernels.fp8_linear(*in_fp8(weight), bias, activation)
            return kernels.linear(weight, bias, activation)

        def norm(size: int) -> Tensor:
            return (torch.rand(size, generator=random) + 0.5).to(kernels.device, kernels.dtype)

        shape, experts = KvShape(2, 24, 24), "experts" in variant
        mlp, *others = (Mlp(linear(96, 48, Activation.SILU), linear(48, 48)) for _ in range(6))
        if experts:
            others = kernels.stack(others) if hasattr(kernels, "stack") else others
            shared = (mlp, linear(1, 48, fp8=False)) if "shared" in variant else ()
            mlp = Mixture(linear(5, 48, fp8=False), others, 2, not shared, *shared)
        widths = dict(zip(HEAD_NORMS, (144, 48) if experts else (24, 24), strict=True))
        more = {name: norm(widths.get(name, 48)) for name in norms}
        vectors = (norm(48).float(), norm(48), None, None)  # Gemma's are float32 in any model
        linears = linear(240, 48), linear(48, 144)
        layer = DecoderLayer(*linears, mlp, *vectors, shape, Attention(6, 0.2), rope)
        layer = replace(layer, residual_scale=scale, **more)
        self.kernels, self.kv = kernels, kernels.kv_layer(shape, pages)
        angles = Rope(torch.logspace(0, -2, 14), torch.ones(14))
        self._run = kernels.decoder_layers(angles, [layer], [self.kv], 1e-2)

    def __call__(self, hidden: Tensor, batch: StepBatch) -> Tensor:
        device = self.kernels.device
        return self._run(hidden.to(device, self.kernels.dtype), batch)


@pytest.mark.parametrize("variant", LAYERS)
def test_a_layer_with_fused_rope_and_kv_write_matches(device, dtype, variant):
    pages, count = scattered([4, 2])
    plain, ours = (Stack(k, variant, count) for k in (PLAIN, TritonKernels(device, dtype)))
    for step in ([range(3)], [range(3, 4), range(1)]):
        batch = batch_of(step, pages)
        hidden = torch.randn(len(batch.slots), 48)
        assert_close(ours(hidden, batch), plain(hidden, batch))


@pytest.mark.parametrize("variant", ["everything", "experts, with a shared one"])
def test_replay_from_padded_buffers_matches_and_writes_no_other_slot(device, recorder, variant):
    pages, count = scattered([4] * 4)
    plain = Stack(PLAIN, variant, count)
    ours = Stack(TritonKernels(device, torch.float32, recorder), variant, count)
    ours.kv.keys.zero_()
    ours.kv.values.zero_()
    written = 0
    for position, rows in enumerate([4, 3, 1]):
        batch = batch_of([range(position, position + 1)] * rows, pages)
        hidden = torch.randn(rows, 48)
        hidden[3:] = torch.nan  # what the padding row of the next step is left with
        live = slice(3)
        assert_close(ours(hidden, batch)[live], plain(hidden, batch)[live])
        written += rows
        for pool in (ours.kv.keys, ours.kv.values):
            assert int((pool != 0).flatten(1).any(1).sum()) == written
    assert recorder.replays == 3


@pytest.mark.parametrize("variant", ["everything", "experts, with a shared one"])
def test_a_layer_in_fp8_is_within_its_rounding_of_one_in_floats(device, variant):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a GPU with FP8")
    pages, count = scattered([3])
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    batch, hidden = batch_of([range(3)], pages), torch.randn(3, 48)
    ours = Stack(TritonKernels(device, dtype), variant, count, fp8=True)(hidden, batch)
    expected = Stack(PLAIN, variant, count)(hidden, batch)
    assert 0.01 < (ours.cpu() - expected).norm() / (expected - hidden).norm() < 0.15


def test_a_graph_is_recorded_once_on_a_step_that_writes_no_page():
    seen, words = [], {0: torch.ones(50, dtype=torch.int32)}
    graphs = Graphs(
        lambda _, works: seen.append(works[0]), lambda run: run() or list, torch.zeros(8), [0]
    )
    graphs.run(torch.zeros(3, 8), words, 4)
    graphs.run(torch.zeros(4, 8), words, 4)
    graphs.run(torch.zeros(2, 8), {0: words[0][:0]}, 2)
    assert [len(work.slots) for work in seen] == [4, 2]
    assert seen[1].slots.tolist() == [layout.NO_SLOT] * 2
    assert not seen[1].words[: layout.HEADER_WORDS].any()


@pytest.mark.parametrize("limit", ["graphs.LAYOUT_WORDS", "products.SIZES"])
def test_a_step_that_no_graph_holds_runs_without_one(device, recorder, monkeypatch, limit):
    small = 20 if "WORDS" in limit else products.SIZES[:1]
    monkeypatch.setattr(f"tokenspool.workers.engine.kernels.cuda.{limit}", small)
    rows = products.SIZES[0] + 1
    pages, count = scattered([rows])
    batch, hidden = batch_of([range(rows)], pages), torch.randn(rows, 48)
    ours = Stack(TritonKernels(device, torch.float32, recorder), "llama", count)
    assert_close(ours(hidden, batch), Stack(PLAIN, "llama", count)(hidden, batch))
    assert not recorder.replays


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
