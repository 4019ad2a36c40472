import json

import pytest

from tests.scripted_worker import say, undisturbed

MODEL = "/v2/models/scripted"
SAID = say("é\n\ndata: ok")


def stream(http, **body):
    response = http.post(f"{MODEL}/versions/1/generate_stream", json=body)
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n") if line]


def test_generate_answers_with_the_prompt_and_its_continuation(http):
    response = http.post(f"{MODEL}/generate", json={"id": "42", "text_input": SAID})
    text = http.job(response.headers["X-Job-Id"])["text"]
    shown = {"id": "42", "model_name": "scripted", "model_version": "1", "text_output": SAID + text}
    assert (response.json(), text) == (shown, "é\n\ndata: ok")


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 3, "exclude_input_in_output": True, "bad_words": "", "stop_words": ""},
        {"parameters": {"max_tokens": 3, "stream": False, "exclude_input_in_output": True}},
        {"sampling_parameters": '{"max_tokens": 3}', "exclude_input_in_output": True},
        {
            "sampling_parameters": {"max_tokens": "3", "top_p": "0.9"},
            "exclude_input_in_output": "True",
        },
        {"max_tokens": [3], "random_seed": [7], "end_id": [1], "exclude_input_in_output": [True]},
        {"max_tokens": 3, "parameters": {"max_tokens": 9, "exclude_input_in_output": True}},
    ],
)
def test_parameters_are_read_wherever_tritons_clients_put_them(http, fields):
    response = http.post(f"{MODEL}/generate", json={"text_input": "a", **fields})
    assert response.json()["text_output"] == undisturbed("a", 3)


def test_a_stream_has_a_frame_for_each_token_and_no_done(http):
    frames = stream(http, id="7", text_input="a", parameters={"max_tokens": 5, "stream": True})
    assert "".join(each["text_output"] for each in frames) == undisturbed("a", 5)
    assert [(each["id"], each["model_name"]) for each in frames] == [("7", "scripted")] * 5
    [one] = stream(http, text_input="a", max_tokens=5, stream=False)
    assert one["text_output"] == "a" + undisturbed("a", 5)


def test_stop_words_end_the_text_and_further_outputs_come_when_asked_for(http):
    frames = stream(http, text_input=SAID, stop_words=["data"], return_finish_reason=True)
    assert "".join(each["text_output"] for each in frames) == "é\n\n"
    assert frames[-1]["finish_reason"] == "stop"


def test_a_failure_is_an_error_text_also_in_a_stream(http):
    assert stream(http, text_input="[fail:1]")[-1] == {"error": "sampling failed: as scripted"}
    response = http.post(f"{MODEL}/generate", json={"text_input": "[fail:1]"})
    assert (response.status_code, response.json()) == (
        422,
        {"error": "sampling failed: as scripted"},
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (f"{MODEL}/generate", {}, 400, "text_input"),
        (f"{MODEL}/generate", {"text_input": "a", "max_tokens": 9000}, 400, "8192"),
        (f"{MODEL}/generate", {"text_input": "a", "bad_words": ["x"]}, 400, "bad_words"),
        (f"{MODEL}/generate", {"text_input": "a", "beam_width": 4}, 400, "beam_width"),
        (f"{MODEL}/generate", {"text_input": "a", "end_id": 13}, 400, "the model ends at [1]"),
        (f"{MODEL}/generate", {"text_input": "a", "parameters": []}, 400, "parameters"),
        (
            f"{MODEL}/generate",
            {"text_input": "a", "sampling_parameters": "{"},
            400,
            "not valid JSON",
        ),
        (f"{MODEL}/versions/2/generate", {"text_input": "a"}, 404, "only version 1"),
        ("/v2/models/other/generate_stream", {"text_input": "a"}, 404, "These are: scripted"),
        (f"{MODEL}/infer", {}, 404, "Use /v2/models/NAME/generate"),
    ],
)
def test_a_bad_request_gets_one_text_that_names_the_cause(http, path, body, status, cause):
    response = http.post(path, json=body)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_the_metrics_count_a_refusal_under_its_code(http):
    def counted():
        return [line for line in http.get("/metrics").text.split("\n") if "unsupported_p" in line]

    before = counted()
    http.post(f"{MODEL}/generate", json={"text_input": "a", "lora_name": "x"})
    assert counted() != before


def test_metadata_describes_a_decoupled_text_model(http):
    assert "generate" in http.get("/v2").json()["extensions"]
    assert http.get(MODEL).json() == http.get(f"{MODEL}/versions/1").json()
    assert http.get(MODEL).json()["outputs"][0]["name"] == "text_output"
    assert http.get(f"{MODEL}/config").json()["model_transaction_policy"] == {"decoupled": True}


def test_readiness_follows_the_workers_and_only_health_needs_no_key(deployment):
    deployment.redis()
    api = deployment.api("--api-key", "secret")
    http = deployment.client(api, headers={"Authorization": "Bearer secret"})
    stranger = deployment.client(api)

    def statuses(client):
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/small/ready")
        return [client.get(path).status_code for path in paths]

    assert statuses(http) == [200, 400, 400]
    worker = deployment.scripted_worker("--name", "org/small")
    assert statuses(http.until_ready()) == [200, 200, 200]
    listed = http.post("/v2/repository/index").json()
    assert listed == [{"name": "small", "version": "1", "state": "READY"}]
    assert statuses(stranger) == [200, 200, 401]
    assert "API key" in stranger.get("/v2/models/small").json()["error"]
    worker.terminate()
    assert statuses(http) == [200, 400, 400]
