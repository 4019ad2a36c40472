"""Images through the Triton kernels: their rows, their positions, and rows that see ahead."""

from functools import partial

import pytest
import torch

from tests.tiny_models import save_tiny_vision_model
from tests.workers.engine.rig import tokens_of
from tests.workers.engine.vision.rig import Original, SeeingRig, noise
from tokenspool.workers.engine.batch import Chunk, ImageRows, StepBatch
from tokenspool.workers.engine.kernels.cuda import attention, layout
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.interface import Attention, KvShape
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading import loader, selfcheck

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
TEXT_MODELS = {
    "gemma3": SMALL | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2_5_vl": {"num_key_value_heads": 1, "num_hidden_layers": 1},
}


@pytest.mark.parametrize("family", [pytest.param("gemma3", marks=pytest.mark.slow), "qwen2_5_vl"])
def test_greedy_text_after_an_image_is_transformers(
    tmp_path, device, recorder, family, monkeypatch
):
    make = partial(TritonKernels, dtype=torch.float32, recorder=recorder)
    monkeypatch.setattr(loader, "_kernels_to_try", lambda *_: [make])
    monkeypatch.setattr(selfcheck.SelfCheck, "mismatch", lambda *_: None)
    save_tiny_vision_model(tmp_path, family, **TEXT_MODELS[family])
    rig, images = SeeingRig(tmp_path, device=device), [noise(26, 17)]
    _, tokens, logprobs = Original(tmp_path).greedy("a{} cat", images, 3)
    engine = rig.engine(256, 5, window_tokens=64)
    outputs = rig.alone(rig.spec("a{} cat", images, 3, logprobs=0), engine)
    assert tokens_of(outputs) == tokens
    assert [each.logprobs.logprob for each in outputs] == pytest.approx(logprobs, abs=2e-3)
    assert recorder.replays


@pytest.mark.parametrize("window", [0, 30])
def test_rows_that_see_ahead_have_the_same_bits_in_any_step(device, window, monkeypatch):
    """The image lies across two chunks of keys, and a cached prefix may end within it."""
    monkeypatch.setattr(attention, "CHUNK_KEYS", 32)
    monkeypatch.setattr(layout, "MAX_SPLIT_ROWS", 24)
    shape, options, image = KvShape(1, 16, 16), Attention(2, 0.25, window), range(12, 37)
    q, k, v = torch.randn(40, 2, 16), torch.randn(40, 1, 16), torch.randn(40, 1, 16)

    def attend(kv, start, stop, on=device):
        batch = StepBatch([Chunk([0] * (stop - start), start, [2, 0, 1], False)])
        batch.images = ImageRows.of_text(batch.columns.positions)
        batch.images.horizons[[at in image for at in range(start, stop)]] = image[-1]
        return kv.attend(*(each[start:stop].to(on) for each in (q, k, v)), batch, options).cpu()

    ours = TritonKernels(device, torch.float32).kv_layer(shape, 3)
    plain = PlainKernels(torch.device("cpu"), torch.float32).kv_layer(shape, 3)
    whole = attend(ours, 0, 40)
    torch.testing.assert_close(whole, attend(plain, 0, 40, "cpu"), atol=1e-4, rtol=1e-4)
    for start, stop in (0, 37), (12, 37), (16, 40), (32, 37):
        assert torch.equal(attend(ours, start, stop), whole[start:stop])
