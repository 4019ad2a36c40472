"""An image's whole way: from a chat, through the store, to the built-in engine."""

import pytest

from tests.engines.stage import GREEDY, Stage, tokens_of
from tests.pictures import inline
from tests.tiny_models import save_tiny_vision_model
from tests.workers.engine.vision.rig import FILES, Original, noise


@pytest.mark.slow
@pytest.mark.real_worker
def test_a_chat_with_images_has_transformers_tokens_wherever_it_is_taken_over(deployment, tmp_path):
    folder = save_tiny_vision_model(tmp_path, "gemma3")
    digests = [noise(60, 40, 1), noise(30, 50, 2)]
    first, second = (inline(FILES[each]) for each in digests)
    chat = [{"role": "user", "content": [first, {"type": "text", "text": "the cat"}, second]}]
    text = "<|im_start|>user\n{}the cat{}<|im_end|>\n<|im_start|>assistant\n"
    prompt, wanted, _ = Original(folder).greedy(text, digests)

    served = Stage(deployment, "builtin", folder)
    assert served.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == prompt
    whole, resumed = served.from_every_offset(None, messages=chat, max_tokens=8, **GREEDY)
    assert tokens_of(whole) == wanted
    assert resumed == [whole] * len(resumed)
