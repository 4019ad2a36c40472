"""An image through the API to a real worker, and on to the next when that one is killed."""

import signal

import pytest

from benchmarks.rig import wait_for
from tests.pictures import inline
from tests.workers.engine.vision.rig import FILES, noise


@pytest.mark.real_worker
@pytest.mark.slow
def test_a_chat_with_an_image_is_transformers_and_outlives_its_worker(
    deployment, folder_of, original_of
):
    deployment.redis()
    http, image = deployment.client(deployment.api()), noise(70, 41)
    folder = folder_of("qwen2_5_vl")
    workers = [deployment.real_worker(folder, "--speculate", "off") for _ in range(2)]
    wait_for(lambda: len(http.workers()) == 2, 180)
    content = [inline(FILES[image]), {"type": "text", "text": "tell me"}]
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0}
    request |= {"max_tokens": 1800, "ignore_eos": True}
    expected = http.events(http.submit(**request))
    text = "<|im_start|>user\n<|vision_start|>{}<|vision_end|>tell me<|im_end|>\n"
    _, tokens, _ = original_of("qwen2_5_vl").greedy(f"{text}<|im_start|>assistant\n", [image])
    assert [event["token_id"] for event in expected[:8]] == tokens

    workers[1].signal_all(signal.SIGSTOP)
    wait_for(lambda: len(http.workers()) == 1)
    http.until_tokens(job_id := http.submit(**request), 5)
    workers[0].kill()
    workers[1].signal_all(signal.SIGCONT)
    assert http.events(job_id)[:-1] == expected[:-1]
    outcomes = [attempt["outcome"] for attempt in http.job(job_id)["attempt_history"]]
    assert outcomes == ["worker_lost", "completed"]
