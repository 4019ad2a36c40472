"""Jobs with images in the step loop: the same bits in any company, and nothing mistaken."""

import random
import threading
from dataclasses import replace

import pytest

from tests.workers.engine.rig import drain, finish, random_prompt, tokens_of
from tests.workers.engine.vision.rig import FILES, noise
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.drafts.draft import Draft
from tokenspool.workers.engine.drafts.lookup import Lookup
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.results import Failure
from tokenspool.workers.engine.vision.encoder import ImageEncoder

CAT, DOG, HEN = noise(70, 41), noise(70, 41, 1), noise(23, 90, 2)
STORY = " once upon a time there lived a small cat who said hello to the world of the dog"


def seen(outputs):
    return list(zip(tokens_of(outputs), (each.logprobs.logprob for each in outputs), strict=True))


class Gate:
    """Reads a job's files, and holds up their encoding until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, digest):
        if threading.current_thread() is not threading.main_thread():
            self.reached.set()
            assert self.opened.wait(60)
        return FILES[digest]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl"])
def test_a_jobs_bits_survive_chunks_company_the_cache_drafts_preemption_and_takeovers(
    seeing, family, overlap, monkeypatch
):
    rig, dice, specs = seeing(family), random.Random(family), []
    for seed in range(10):
        images = dice.choices([CAT, DOG, HEN], k=dice.randint(0, 2))
        text = "".join(STORY[: dice.choice([0, 9, 80])] + "{}" for _ in images) + " the end"
        options = {"temperature": 1.0, "seed": seed, "logprobs": 0, "ignore_eos": True}
        specs.append(rig.spec(text, images, 40, cache_scope=dice.choice("ab"), **options))
    answers = [seen(rig.alone(spec)) for spec in specs]
    wholes = [s.prompt + [token for token, _ in a] for s, a in zip(specs, answers, strict=True)]

    def draft(lookup, most):
        known = lookup._tokens
        whole = next((each for each in wholes if each[: len(known)] == known), [])
        tokens = [*whole[len(known) :][:2], rig.vision.placeholder_id][:most]
        return Draft(tokens, [1.0] * len(tokens))

    monkeypatch.setattr(Lookup, "draft", draft)
    pool = max(map(len, wholes)) + 48
    drafts = None if overlap else Speculation(clock=iter(range(10**6)).__next__)
    engine = rig.engine(pool, 19, window_tokens=64, overlap=overlap, speculation=drafts)
    for logged in (0, 5):
        past = [[token for token, _ in answer[:logged]] for answer in answers]
        jobs = [rig.job(key, spec, past[key]) for key, spec in enumerate(specs)]
        assert list(map(seen, finish(engine, jobs))) == [each[logged:] for each in answers]
    assert engine.scheduler.preemptions
    assert overlap or engine.speculator.accepted
    assert bool(engine.scheduler.windows) == (family == "gemma3")
    assert not any(entry.users for entry in rig.encoder._entries.values())


def test_a_cached_prefix_may_end_among_rows_that_see_one_another(seeing):
    rig = seeing("gemma3")
    spec = rig.spec("{} the", [CAT], logprobs=0)
    expected = seen(rig.alone(spec, engine := rig.engine()))
    outputs = rig.alone(spec, engine)
    assert spec.prompt[outputs[0].cached_tokens] == rig.vision.placeholder_id
    assert seen(outputs) == expected


@pytest.mark.parametrize("family", ["llava", "gemma3", "mistral3"])
def test_two_images_of_one_size_share_only_the_text_before_them(seeing, family):
    rig = seeing(family)
    cat, dog = (rig.spec(STORY + "{}" + STORY, [each], logprobs=0) for each in (CAT, DOG))
    as_text = replace(cat, images=[])
    assert cat.prompt == dog.prompt
    alone, engine = [seen(rig.alone(each)) for each in (cat, dog, as_text)], rig.engine()
    after = [rig.alone(each, engine) for each in (cat, dog, as_text)]
    assert list(map(seen, after)) == alone
    assert alone[0] != alone[1] != alone[2]
    before = cat.prompt.index(rig.vision.placeholder_id) // 16 * 16
    assert [each[0].cached_tokens for each in after] == [0, before, before]


def test_an_image_is_encoded_once_for_each_key(seeing):
    rig = seeing("idefics3")
    engine, spec = rig.engine(), rig.spec("{} and {} again", [CAT, CAT])
    firsts = [each[0] for each in rig.together([spec] * 3, engine)]
    rig.alone(rig.spec(STORY + "{} it", [CAT]), engine)
    assert rig.encoder.encoded == 1
    assert [each.cached_tokens > 0 for each in firsts] == [False, True, True]
    (other, *_) = rig.alone(replace(spec, cache_scope="another key"), engine)
    assert (rig.encoder.encoded, other.cached_tokens) == (2, 0)


def test_the_next_turn_reads_no_file_whose_tokens_are_cached(seeing):
    rig = seeing("qwen2_5_vl")
    engine = rig.engine()
    rig.encoder = ImageEncoder(rig.encoder.tower, cache_bytes=0)
    rig.alone(rig.spec("{}" + STORY, [CAT]), engine)
    assert not rig.encoder._entries
    turn = rig.spec("{}" + STORY + "{} it", [CAT, HEN], logprobs=0)
    outputs = rig.alone(turn, engine, read={HEN: FILES[HEN]}.__getitem__)
    assert seen(outputs) == seen(rig.alone(turn))


def test_the_rows_used_longest_ago_make_room(seeing):
    rig = seeing("llava")
    engine = rig.engine()
    rig.encoder = ImageEncoder(rig.encoder.tower, cache_bytes=2 * rig.vision.tokens * 64 * 4)
    counts = []
    for turn, image in enumerate([CAT, DOG, CAT, HEN, CAT, DOG]):
        rig.alone(rig.spec(str(turn) + "{} it", [image], 1), engine)
        counts.append(rig.encoder.encoded)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_other_jobs_go_on_while_an_image_is_encoded_and_a_cancel_stops_that(seeing):
    rig, gate = seeing("llava"), Gate()
    engine = rig.engine()
    engine.add(rig.job("image", rig.spec(STORY + "{} it", [CAT]), read=gate))
    engine.add(rig.job("text", JobSpec(random_prompt(40), 20)))
    results = [each for _ in range(25) for each in engine.step()]
    assert [each.key for each in results] == ["text"] * 20
    assert gate.reached.wait(60)
    engine.remove("image")
    gate.opened.set()
    assert len(rig.alone(rig.spec("{} it", [DOG]), engine)) == 8
    assert rig.encoder.encoded == 1


def test_an_image_that_cannot_be_read_fails_only_the_job_that_read_it(seeing):
    rig, gate = seeing("llava"), Gate()
    engine = rig.engine()

    def cut_short(digest):
        return gate(digest)[: 90 if gate.reached.is_set() else None]

    engine.add(rig.job("bad", rig.spec("a{} it", [CAT]), read=cut_short))
    engine.add(rig.job("good", rig.spec("b{} it", [CAT])))
    assert not engine.step()
    gate.opened.set()
    failure, *others = drain(engine)
    assert failure.key == "bad"
    assert failure.message.startswith("image 1 could not be encoded: ")
    assert len(tokens_of(others)) == 8


def test_an_image_that_no_step_has_the_memory_for_fails_its_job(seeing, monkeypatch):
    rig = seeing("gemma3")
    forward = rig.model.forward

    def small(batch):
        if len(batch.columns.tokens) > 20:
            raise MemoryError("no room")
        return forward(batch)

    monkeypatch.setattr(rig.model, "forward", small)
    image, text = rig.together([rig.spec("{} it", [CAT]), JobSpec(random_prompt(9), 30)])
    assert image == [Failure(0, "out of memory, even alone: no room")]
    assert len(tokens_of(text)) == 30


def test_a_grammar_holds_after_an_image(seeing):
    rig = seeing("mistral3")
    outputs = rig.alone(rig.spec("{} it", [CAT], grammar='start: "cat" | "dog"'))
    assert "".join(each.text for each in outputs) in ("cat", "dog")


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (
            "{} <image_soft_token> it",
            {},
            "has 37 <image_soft_token> tokens, and its images need 36",
        ),
        ("<image_soft_token>" * 36, {}, "ends within an image"),
        ("<image_soft_token> a" * 36, {}, "has text among an image's"),
        ("{} it", {"prompt_logprobs": True}, "cannot score a prompt that has images"),
    ],
)
def test_a_prompt_that_does_not_match_its_images_is_refused(seeing, text, options, reason):
    rig = seeing("gemma3")
    with pytest.raises(ValueError, match=reason):
        rig.job(0, rig.spec(text, [CAT], **options))
