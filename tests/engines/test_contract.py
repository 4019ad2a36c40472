"""What every engine must do alike: the built-in one, llama-server and vLLM."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from jsonschema import validate
from transformers import AutoModelForCausalLM

from tests import batching
from tests.deployment import text_of
from tests.engines.servers import CONTEXT
from tests.engines.stage import BYTES, GREEDY, ID_OF, favouring, tokens_of
from tests.tiny_models import EOS_ID
from tests.web.dialects.openai.clients import client_of, refusal, user
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.registry import Registry

pytestmark = [pytest.mark.slow, pytest.mark.real_worker, pytest.mark.timeout(1200)]

PROMPT = [0, 300, 310, 320]
SPLIT = favouring("éñ漢")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 12, "maxLength": 24},
        "kind": {"enum": ["chèvre", "鸚鵡"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "kind", "legs"],
    "additionalProperties": False,
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


@pytest.fixture(scope="module")
def reference(folder):
    """transformers' log probabilities, or raw logits, at each position of a sequence."""
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def scores(tokens, raw=False):
        logits = model(torch.tensor([tokens])).logits[0]
        return logits if raw else logits.log_softmax(-1)

    return scores


def scores_of(reference, tokens):
    return reference(PROMPT + tokens)[len(PROMPT) - 1 : -1]


@pytest.mark.parametrize("fields", [{}, SPLIT], ids=["any", "split characters"])
def test_greedy_tokens_and_their_logprobs_are_those_of_transformers(stage, reference, fields):
    events = stage.events(PROMPT, max_tokens=40, **GREEDY, **fields)
    scored = stage.events(PROMPT, max_tokens=40, logprobs=3, **GREEDY, **fields)
    tokens = tokens_of(events)
    scores = scores_of(reference, tokens)
    biased = scores.clone()
    biased[:, list(map(int, fields.get("logit_bias", ())))] += 100
    assert (len(tokens), tokens) == (40, biased.argmax(1).tolist())
    assert text_of(events) == b"".join(map(BYTES, tokens)).decode(errors="replace")
    assert tokens_of(scored) == tokens
    for event, row in zip(scored, scores, strict=False):
        assert event["logprob"] == pytest.approx(row[event["token_id"]].item(), abs=2e-3)
        top = [each["logprob"] for each in event["top_logprobs"]]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=2e-3)


def test_a_takeover_inside_a_character_gives_the_same_events(stage):
    whole, resumed = stage.from_every_offset(PROMPT, max_tokens=12, **GREEDY, **SPLIT)
    assert [c for c in text_of(whole) if not c.isascii() and c != "\ufffd"]
    assert all(events == whole for events in resumed)


def test_a_takeover_inside_a_stop_string_ends_at_the_same_place(stage):
    fields = {"max_tokens": 40, **GREEDY, **favouring("abcdefghijklmnop")}
    text = text_of(stage.events(PROMPT, **fields))
    whole, resumed = stage.from_every_offset(PROMPT, stop=text[8:16], **fields)
    assert (text_of(whole), whole[-1]["finish_reason"]) == (text[: text.index(text[8:16])], "stop")
    assert all(events == whole for events in resumed)


def test_a_takeover_knows_whether_a_stop_string_is_in_the_reasoning(stage):
    def log_of(text):
        return [{"token_id": ID_OF[each.encode()], "text": each} for each in text]

    thought = "<think>a\n</think>\n"
    fields = {"messages": user("hi"), "stop": ["a", "\n"], "max_tokens": 24, **favouring("a")}
    logs = [log_of(thought[:9]), log_of(thought + "b")]
    jobs = map(stage.http.result, stage.resumed(logs, lambda: stage.http.submit(**fields)))
    assert [
        (j["message"]["reasoning"], j["message"]["content"], j["finish_reason"]) for j in jobs
    ] == [
        ("a\n" + "a" * 15, "", "length"),
        ("a", "b", "stop"),
    ]


@pytest.mark.parametrize("sampling", [GREEDY, {"top_k": 1}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.1},
        {"repetition_penalty": 1.1},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties_count_the_same_also_after_a_takeover_or_are_refused_at_submit(
    stage, reference, penalties, sampling
):
    prompt = [*PROMPT, *(ID_OF[letter] for letter in (b"a", b"b", b"c") * 9)]
    fields = {"max_tokens": 24, **sampling, **favouring("abcdefghij", 20)}
    is_refused = stage.engine != "builtin" and len(penalties) > 1
    if is_refused or (stage.engine == "llama-server" and "presence_penalty" in penalties):
        answer = stage.http.post("/v1/jobs", json={"prompt": prompt, **fields, **penalties})
        assert refusal(answer)["param"] in penalties
        return
    whole, resumed = stage.from_every_offset(prompt, 5, **fields, **penalties)
    assert whole != stage.events(prompt, **fields)
    assert all(events == whole for events in resumed)
    tokens = tokens_of(whole)
    for count, logits in enumerate(reference(prompt + tokens, raw=True)[len(prompt) - 1 : -1]):
        logits[list(map(int, fields["logit_bias"]))] += 20
        seen, factor = list({*prompt, *tokens[:count]}), penalties.get("repetition_penalty", 1)
        logits[seen] *= torch.where(logits[seen] < 0, factor, 1 / factor)
        for token, times in Counter(tokens[:count]).items():
            logits[token] -= penalties.get("presence_penalty", 0)
            logits[token] -= penalties.get("frequency_penalty", 0) * times
        assert logits.argmax() == tokens[count], count


@pytest.mark.parametrize("sampling", [GREEDY, {"seed": 1}], ids=["greedy", "sampled"])
def test_a_schema_holds_after_a_takeover_in_the_middle(stage, sampling):
    whole, resumed = stage.from_every_offset(PROMPT, 7, max_tokens=200, **FORMAT, **sampling)
    for events in [whole, *resumed]:
        assert events[-1]["finish_reason"] == "stop"
        validate(json.loads(text_of(events)), SCHEMA)
        assert sampling != GREEDY or events == whole


def test_a_forced_tool_call_holds_after_a_takeover(stage):
    tools = [{"type": "function", "function": {"name": "adopt", "parameters": SCHEMA}}]
    body = {"messages": user("hi"), "tools": tools, "tool_choice": "required", "seed": 2}
    body |= {"parallel_tool_calls": False, "reasoning_effort": "none", "max_tokens": 300}
    first = stage.http.post("/v1/chat/completions", json=body)
    whole = stage.http.events(first.headers["X-Job-Id"])
    answers = []

    def submit():
        request = stage.http.build_request(
            "POST", "/v1/chat/completions", json=body | {"stream": True}
        )
        answers.append(stage.http.send(request, stream=True))

    stage.resumed([whole[:count] for count in range(3, len(whole) - 1, 9)], submit)
    for answer in answers:
        chunks = [json.loads(line[6:]) for line in answer.iter_lines() if line[:7] == "data: {"]
        choices = [chunk["choices"][0] for chunk in chunks]
        calls = [call for each in choices for call in each["delta"].get("tool_calls", ())]
        assert (calls[0]["function"]["name"], choices[-1]["finish_reason"]) == (
            "adopt",
            "tool_calls",
        )
        validate(json.loads("".join(c["function"].get("arguments", "") for c in calls)), SCHEMA)


def test_a_schema_has_the_models_own_logprobs(stage, reference):
    events = stage.events(PROMPT, max_tokens=200, logprobs=0, **FORMAT, **GREEDY)
    tokens = tokens_of(events)
    expected = scores_of(reference, tokens)[range(len(tokens)), tokens].tolist()
    assert [event["logprob"] for event in events[:-1]] == pytest.approx(expected, abs=2e-3)


def test_a_seed_repeats_a_text_and_another_gives_another(stage):
    texts = [text_of(stage.events(PROMPT, max_tokens=20, seed=n)) for n in (-5, -5, 2**64 - 1)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("field", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_each_cut_off_can_narrow_sampling_to_the_best_token(stage, field):
    narrow = stage.events(PROMPT, max_tokens=12, temperature=2, seed=1, **field)
    assert narrow == stage.events(PROMPT, max_tokens=12, **GREEDY)


def test_eos_ends_a_job_unless_it_is_too_soon_or_ignored(stage):
    def run(**fields):
        bias = {str(EOS_ID): 100, str(ID_OF[b"a"]): 50}
        events = stage.events(PROMPT, max_tokens=6, logit_bias=bias, **GREEDY, **fields)
        return len(events) - 1, text_of(events), events[-1]["finish_reason"]

    assert run() == (1, "", "stop")
    assert run(min_tokens=3) == (4, "aaa", "stop")
    assert run(ignore_eos=True) == (6, "", "length")


def test_a_job_can_fill_the_context_that_was_learnt(stage):
    assert stage.http.workers()[0]["context_length"] == CONTEXT
    job = stage.http.run([300] * (CONTEXT - 5), **GREEDY, **favouring("a"))
    assert (job["text"], job["finish_reason"]) == ("aaaaa", "length")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_every_route_gives_the_same_text(stage):
    http, fields = stage.http, {**GREEDY, **favouring("abcdefgh")}
    plain = http.run("hi", max_tokens=6, **fields)["text"]
    chat = http.run(messages=user("hi"), max_tokens=6, **fields)["text"]
    assert len(plain) == len(chat) == 6
    with client_of(http) as client:
        asked = {"model": "m", "extra_body": fields}
        assert (
            client.completions.create(prompt="hi", max_tokens=6, **asked).choices[0].text == plain
        )
        chunks = client.chat.completions.create(
            messages=user("hi"), max_tokens=6, stream=True, **asked
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == chat
        assert client.responses.create(input="hi", max_output_tokens=6, **asked).output_text == chat
    body = {"text_input": "hi", "max_tokens": 6, **fields}
    assert http.post("/v2/models/m/generate", json=body).json()["text_output"] == f"hi{plain}"
    lines = batching.lines_of([{"prompt": "hi", "max_tokens": 6, **fields}] * 9)
    batch = batching.ended(http, batching.create(http, lines))
    assert [line["response"]["body"]["text"] for line in batching.results(http, batch)] == [
        plain
    ] * 9


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 0}, {"max_tokens": 3}, {"max_tokens": 9, **FORMAT}], ids=range(3)
)
def test_a_prompt_is_scored_or_that_is_refused_at_submit(stage, reference, fields):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 2, **GREEDY, **fields}
    answer = stage.http.post("/v1/completions", json=body)
    if stage.engine == "llama-server":
        assert "echo with logprobs is not supported" in refusal(answer)["message"]
        return
    written = tokens_of(stage.http.events(answer.headers["X-Job-Id"]))[: fields["max_tokens"]]
    tokens, given = PROMPT + written, answer.json()["choices"][0]["logprobs"]
    scores = reference(tokens)[:-1]
    expected = scores[range(len(scores)), tokens[1:]].tolist()
    assert given["token_logprobs"] == pytest.approx([None, *expected], abs=2e-3)
    best = [max(top.values()) for top in given["top_logprobs"][1:]]
    assert best == pytest.approx(scores.amax(1).tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "field", [{"temperature": 3}, {"logit_bias": dict.fromkeys(range(1025), 1)}], ids=min
)
def test_a_value_beyond_vllms_limits_runs_or_is_refused_at_submit(stage, field):
    if stage.engine == "vllm":
        answer = stage.http.post("/v1/jobs", json={"prompt": PROMPT, **field})
        assert refusal(answer)["param"] == min(field)
    else:
        assert len(stage.events(PROMPT, max_tokens=2, min_tokens=2, **field)) == 3


def test_a_key_gets_nothing_from_the_cache_that_another_has_filled(stage):
    queue = Registry(stage.redis).catalog().find("m").queue
    spec = JobSpec(list(range(400, 700)), 1)

    def hits(scope):
        """Count the prompt's tokens that were not computed."""
        before = stage.server and stage.server.computed_tokens()
        job = NewJob(replace(spec, cache_scope=scope), 60)
        Store(stage.redis).submit(queue, [job], Admission())
        shown = stage.http.result(job.id)["usage"]["cached_tokens"]
        return 300 - (stage.server.computed_tokens() - before) if stage.server else shown

    assert hits("") == hits("ann") == hits("bob") == 0
    assert hits("") >= 256
    # llama-server has one cache for all, so it serves only a deployment without keys.
    assert (hits("ann") >= 256) == (stage.engine != "llama-server")
