"""The native kernels against the plain ones, on every instruction set that runs here."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from tests.workers.engine.rig import CPU, KERNEL_DIR
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderEnds,
    DecoderLayer,
    KvShape,
    Mlp,
    Rope,
    rms_norm,
)
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.kernels.sampling import NO_TOKEN, SamplingParams
from tokenspool.workers.engine.pages import pages_for

# Given weights and KV that are already rounded, it is exact for both types.
PLAIN = PlainKernels(CPU, torch.float32)
VOCABULARY = 75


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def native(request, instructions):
    torch.manual_seed(0)
    return NativeKernels(instructions, request.param, 3, KERNEL_DIR)


def noise(native, *shape):
    """Values that the kernels' type holds exactly."""
    return torch.randn(shape).to(native.dtype).float()


def assert_close(ours, expected, tolerance=2e-5):
    assert ours.shape == expected.shape
    # Near zero, torch's own GELU loses its digits in 1 + tanh.
    assert (ours - expected).abs().max() <= tolerance * expected.abs().max() + 1e-6


def rounds_activations(native):
    return native.dtype == torch.bfloat16 and native.name.endswith("bf16")


def steps_over(lengths, seed=0):
    """Batches that take sequences on scattered pages through chunks, then token by token."""
    rng = random.Random(seed)
    free = list(range(sum(map(pages_for, lengths))))
    rng.shuffle(free)
    pages = [[free.pop() for _ in range(pages_for(length))] for length in lengths]
    done = [0] * len(lengths)
    while done != lengths:
        pieces = []
        for i, length in enumerate(lengths):
            if done[i] < length:
                count = max(1, min(rng.choice([1, 2, 7, 19, 40]), length - done[i] - 3))
                pieces.append(Chunk([0] * count, done[i], pages[i], True))
                done[i] += count
        yield StepBatch(pieces)


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_linear_layers_match_over_odd_shapes(native, activation):
    for outputs, inputs in [(1, 1), (3, 2), (17, 31), (64, 64), (65, 129), (130, 1537)]:
        weight = noise(native, outputs * (1 + bool(activation)), inputs)
        bias = noise(native, len(weight)) if inputs % 2 else None
        ours, plain = (
            native.linear(weight, bias, activation),
            PLAIN.linear(weight, bias, activation),
        )
        for rows in [*range(1, 10), 17, 70]:
            x = noise(native, rows, inputs)
            assert_close(ours(x), plain(x))
        assert ours(x[:0]).shape == (0, outputs)


def test_a_rows_result_is_the_same_to_the_bit_in_any_batch(native):
    layer, x = native.linear(noise(native, 70, 67), None), torch.randn(21, 67)
    assert torch.equal(layer(x), torch.cat([layer(part) for part in x.split([1, 2, 5, 13])]))


def test_a_packed_weight_gives_its_rows_back(native):
    weight, indices = noise(native, 75, 33), torch.tensor([74, 0, 31, 32, 0, 64])
    assert torch.equal(native.linear(weight, None).rows(indices).float(), weight[indices])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (KvShape(1, 1, 1), Attention(1, 1.0)),
        (KvShape(3, 64, 64), Attention(9, 0.125)),
        (KvShape(1, 7, 33), Attention(11, 0.4, window=5)),
        (KvShape(2, 80, 96), Attention(2, 0.1, window=33, softcap=2.0)),
        (KvShape(2, 18, 130), Attention(4, 0.3, window=16, sinks=torch.tensor([-3.0, 0, 2, 6]))),
    ],
    ids=["smallest", "grouped", "window", "softcap", "sinks"],
)
def test_attention_matches_over_odd_shapes_on_pages_that_held_nan(native, shape, options):
    lengths = [1, 16, 37, 101]
    pages = sum(map(pages_for, lengths))
    ours, plain = native.kv_layer(shape, pages), PLAIN.kv_layer(shape, pages)
    sizes = [(options.heads, shape.key_size), (shape.kv_heads, shape.key_size)]
    sizes.append((shape.kv_heads, shape.value_size))
    stranger = StepBatch([Chunk([0] * pages * 16, 0, list(range(pages)), True)])
    for pool in (ours, plain):
        pool.attend(*(torch.full((pages * 16, *s), torch.nan) for s in sizes), stranger, options)
    for batch in steps_over(lengths):
        q, k, v = (noise(native, len(batch.tokens), *size) for size in sizes)
        assert_close(
            ours.attend(q, k, v, batch, options),
            plain.attend(q, k, v, batch, options),
            5e-3 if rounds_activations(native) else 2e-5,
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [Attention(3, 0.5, sinks=torch.tensor([-3.0, 2, 9])), Attention(3, 0.5, 4100, softcap=2.0)],
    ids=["sinks", "window"],
)
def test_attention_over_several_segments_matches_and_is_the_same_in_any_batch(native, options):
    shape, length = KvShape(1, 8, 33), 2 * 4096 + 16
    pages = random.Random(0).sample(range(pages_for(length)), pages_for(length))
    q, k, v = (noise(native, length, *size) for size in [(3, 8), (1, 8), (1, 33)])

    def attend(pool, *spans, options=options):
        batch = StepBatch(Chunk([0] * len(span), span.start, pages, True) for span in spans)
        rows = batch.positions
        return pool.attend(q[rows], k[rows], v[rows], batch, options)

    ours, plain = native.kv_layer(shape, len(pages)), PLAIN.kv_layer(shape, len(pages))
    for pool in (ours, plain):
        attend(pool, range(length), options=replace(options, window=1))
    # Each crosses into a segment, and in the last, the window begins to leave out the first.
    spans = range(4090, 4102), range(8188, 8200)
    together = attend(ours, *spans)
    assert_close(together, attend(plain, *spans), 5e-3 if rounds_activations(native) else 2e-5)
    # A token that is written clears its odd neighbour, so each goes in order.
    alone = [attend(ours, range(at, at + 1)) for span in spans for at in span]
    assert torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize(
    ("head", "ropes", "extras", "window", "scale"),
    [
        (6, [range(3)] * 2, ["query_norm", "key_norm"], 0, 1.0),
        (40, [range(20)] * 2, [], 9, 1.0),
        (41, [range(2, 19), range(0)], ["query_norm", "key_norm", "mlp_output_norm"], 9, 0.7),
        (8, [range(4), range(4, 8)], ["attention_output_norm"], 0, 1.0),
        (10, [range(5)] * 2, ["all_heads", "sinks"], 9, 1.0),
    ],
)
def test_every_row_of_a_whole_decoder_matches_over_odd_shapes(
    native, head, ropes, extras, window, scale
):
    hidden, wide, heads, lengths = 37, 51, 6, [45, 1, 18]
    shape, attention = KvShape(2, head, head), Attention(heads, head**-0.5, window)
    sizes = [((heads + 4) * head, hidden), (hidden, heads * head), (2 * wide, hidden)]
    weights = [noise(native, *size) / 8 for size in [*sizes, (hidden, wide)]]
    *vectors, norm = torch.rand(3, hidden) + 0.5
    more = {name: torch.rand(hidden if "output" in name else head) + 0.5 for name in extras}
    if more.pop("all_heads", None) is not None:
        more |= {"query_norm": torch.rand(heads * head) + 0.5, "key_norm": torch.rand(2 * head)}
    if more.pop("sinks", None) is not None:
        attention = replace(attention, sinks=torch.randn(heads).bfloat16())
    table, out = noise(native, VOCABULARY, hidden), noise(native, VOCABULARY, hidden)
    angles = Rope(torch.rand(20), 1 - torch.rand(20) / 4)
    softcap = 0.0 if scale == 1 else 30.0

    def stack(kernels):
        linears = [kernels.linear(w, w[:, 0], Activation(i == 2)) for i, w in enumerate(weights)]
        layer = DecoderLayer(
            *linears[:2], Mlp(*linears[2:]), *vectors, None, None, shape, attention, range(0)
        )
        layers = [replace(layer, rope=rope, residual_scale=scale, **more) for rope in ropes]
        return layers, [kernels.kv_layer(shape, sum(map(pages_for, lengths))) for _ in ropes], 1e-5

    embedding, lm_head = native.linear(table, None), native.linear(out, None)
    ends = DecoderEnds(embedding, angles, norm, lm_head, scale, scale, softcap)
    whole = native.decoder(ends, *stack(native))
    plain_layers = PLAIN.decoder_layers(ends.rope, *stack(PLAIN))
    for batch in steps_over(lengths):
        batch.tokens.random_(VOCABULARY)
        batch.columns.logit_rows[:] = array("q", range(len(batch.tokens)))
        last = plain_layers(scale * table[batch.tokens], batch)
        plain = scale * rms_norm(last, norm, 1e-5) @ out.T
        plain = softcap * (plain / softcap).tanh() if softcap else plain
        assert_close(whole(batch), plain, 2e-2 if native.dtype == torch.bfloat16 else 2e-5)


@pytest.mark.parametrize("size", [1, 3, 255, 257, 1000])
def test_samples_match_token_for_token(instructions, size):
    native = NativeKernels(instructions, torch.float32, 3, KERNEL_DIR)
    settings = [(0.0, 1.0, 0.0), (1.0, 1.0, 0.0), (0.7, 0.6, 0.0), (2.0, 0.9, 0.1), (1.0, 0.0, 1.0)]
    params = [
        SamplingParams(*each, key % 3 * 4, 2**64 - 1, key) for key, each in enumerate(settings * 20)
    ]
    logits = torch.randn(len(params), size, generator=torch.Generator().manual_seed(size)) * 2
    logits[50:, 1::2] = -torch.inf
    logits[0:2, -1], logits[5:7, -1], logits[10:12] = torch.nan, torch.inf, -torch.inf
    tokens = native.sample(logits, params)
    assert tokens == PLAIN.sample(logits, params)
    assert [row for row, token in enumerate(tokens) if token == NO_TOKEN] == [0, 1, 5, 6, 10, 11]
