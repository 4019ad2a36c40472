import pytest

from tests.tokenspool.commands.server.up.planning import plan_workers
from tokenspool.commands.server.up.config import read_config
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.memory import Need
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings

GB = 10**9
NEEDS = {"large": 16 * GB, "small": 2 * GB, "huge": 40 * GB}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **shared):
        (tmp_path / "models.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "models.toml", ModelPlan(WorkerSettings(**shared), "auto"))

    return read


def tables(*bodies):
    return "".join(f"[[model]]\n{body}\n" for body in bodies)


def estimate(worker):
    totals = {0: 40 * GB, 1: 20 * GB}
    return Need(NEEDS.get(worker.model, GB) // (worker.device.count("+") + 1), totals)


def fractions(plans, gpus=2):
    workers = plan_workers(plans, lambda: gpus, estimate)
    return [(each.model, each.device, round(each.memory_fraction, 3)) for each in workers]


def test_a_table_takes_a_worker_s_options_and_the_command_line_gives_the_rest(read):
    text = tables(
        'model = "org/a"\nname = "fast"\ndevices = "0:32,1"\nkv-tokens = 4096\ndefault = true',
        'model = "org/b"\ndevices = [0, "1:4"]\nstep_timeout = 7.5\ndtype = "float16"',
        'model = "org/c"\ndevice = 1\nengine = "builtin"\nconcurrency = "8"',
    )
    a, b, c = read(text, dtype="float32")
    settings = WorkerSettings(model="org/a", name="fast", kv_tokens=4096, dtype="float32")
    assert a == ModelPlan(settings, "0:32,1", is_default=True)
    assert b == ModelPlan(WorkerSettings(model="org/b", step_timeout=7.5, dtype="float16"), "0,1:4")
    assert (c.devices, c.settings.concurrency) == ("1", 8)


def test_a_switch_is_true_or_false(read):
    plans = read(tables('model = "a"\ncelery-events = false', 'model = "b"'), celery_events=True)
    assert [plan.settings.celery_events for plan in plans] == [False, True]
    with pytest.raises(StartError, match="celery_events is 'no', not true or false"):
        read(tables('model = "a"\ncelery-events = "no"'))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(read, encoding):
    [plan] = read('[[model]]\r\nmodel = "org/a"\r\nname = "été"\r\n', encoding)
    assert plan.settings.served_name == "été"


def test_a_folder_is_found_beside_the_file_and_named_as_it_is_written(read, tmp_path):
    (tmp_path / "tuned").mkdir()
    [plan] = read(tables('model = "./tuned"'))
    assert (plan.settings.model, plan.settings.name) == (str(tmp_path / "tuned"), "./tuned")


def test_a_draft_model_is_found_beside_the_file_or_on_the_hub(read, tmp_path):
    (tmp_path / "small").mkdir()
    text = tables('model = "a"\ndraft-model = "small"', 'model = "b"\ndraft_model = "org/small"')
    assert [plan.settings.draft_model for plan in read(text)] == [
        str(tmp_path / "small"),
        "org/small",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a table for each model"),
        ('model = "a"', "needs a table for each model"),
        ("[[model]\n", r"is not TOML.*line 1"),
        ('port = 1\n[[model]]\nmodel = "a"', "'port' outside a"),
        (tables('model = "a"', 'name = "b"'), 'number 2: it needs model = "NAME"'),
        (
            tables('model = "a"\ncontex = 5'),
            "'contex' is not a worker's option; did you mean context",
        ),
        (tables('model = "a"\nredis_url = "x"'), "'redis_url' is not a worker's option"),
        (tables('model = "a"\ncontext = 1'), "context: '1' is not a number from 2"),
        (tables('model = "a"\nconcurrency = true'), "concurrency is True, not a number"),
        (tables('model = "a"\ndtype = "int3"'), "dtype is 'int3', not one of auto"),
        (tables('model = "a"\ndefault = "yes"'), "not true or false"),
        (tables('model = "a"\nengine = "other"'), "engine is 'other', not one of auto, built"),
        (tables('model = "a"\ndevice = 0\ndevices = 1'), "both device and devices"),
        (tables('model = "a"\nkv-tokens = 16\nkv_tokens = 32'), "there twice"),
        (tables('model = "a"', 'model = "b"\nname = "a"'), "two models are named a"),
        (tables(*(f'model = "{name}"\ndefault = true' for name in "ab")), "default of a, b"),
        (tables(*['model = "a"'] * 65), "65 models, and the limit is 64"),
        ("#" * (2**20 + 1), "over 1,048,576 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_place(read, text, cause):
    with pytest.raises(StartError, match=rf"models\.toml.*{cause}"):
        read(text)


def test_models_on_one_device_get_what_they_need_and_equal_parts_of_the_rest(read):
    plans = read(tables('model = "large"\ndevices = 0', 'model = "small"\ndevices = "0,1"'))
    # Of 36 GB, 18 are needed, and each gets 9 more.
    assert fractions(plans) == [
        ("large", "0", 25 / 40),
        ("small", "0", 11 / 40),
        ("small", "1", 0.9),
    ]


def test_a_model_that_spreads_over_gpus_gets_its_smallest_share(read):
    plans = read(tables('model = "large"\ndevices = "0+1"', 'model = "small"\ndevices = 1'))
    assert fractions(plans) == [("large", "0+1", 12 / 20), ("small", "1", 6 / 20)]


def test_a_table_s_own_fraction_stands_and_the_others_share_what_is_left(read):
    text = tables('model = "x"\ndevices = "0,0"\nmemory_fraction = 0.5', 'model = "y"\ndevices = 0')
    assert fractions(read(text)) == [("x", "0", 0.25), ("x", "0", 0.25), ("y", "0", 0.4)]


def test_models_that_do_not_fit_together_each_leave_room_for_the_smallest(read):
    text = tables(
        *(f'model = "{m}"\nname = "{n}"' for n, m in enumerate(["large"] * 3 + ["small"]))
    )
    # Any two of the large and the small one need 34 GB of 36, so each gets a third of the rest.
    assert [share for *_, share in fractions(read(text), gpus=1)] == [0.417] * 3 + [0.067]


def test_a_model_that_seems_too_large_gets_the_whole_device_to_try(read):
    plans = read(tables('model = "huge"', 'model = "small"'))
    assert fractions(plans, gpus=1) == [("huge", "0", 0.9), ("small", "0", 0.9)]


def test_an_embedding_model_gets_what_it_needs_and_leaves_the_rest_to_a_kv_pool():
    needs = [Need(2 * GB, {0: 20 * GB}, has_pool=False), Need(6 * GB, {0: 20 * GB})]
    plans = [ModelPlan(WorkerSettings(model=name), "0") for name in ("embedder", "chat")]
    workers = plan_workers(plans, lambda: 1, lambda each: needs[each.model == "chat"])
    assert [each.memory_fraction for each in workers] == pytest.approx([0.1, 0.8])
