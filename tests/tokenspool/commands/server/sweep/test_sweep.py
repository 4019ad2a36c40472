import json
import subprocess
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks.rig import TOKENSPOOL, clean_environment
from tokenspool.cli import main
from tokenspool.commands.server.sweep.load import time_per_token
from tokenspool.commands.server.sweep.plots import draw_plots
from tokenspool.commands.server.sweep.report import Report
from tokenspool.commands.server.sweep.results import Arrangement, Budget, Measured, Trial


@pytest.mark.slow
def test_a_sweep_measures_what_fits_survives_what_does_not_and_touches_no_deployment(
    deployment, tiny_model, tmp_path
):
    running = deployment.redis()
    (prompts := tmp_path / "prompts.csv").write_text("id;Prompt\n1;once upon\n2;a small cat\n")
    # Room for one worker's process, and not for two.
    fraction = 520e6 / psutil.virtual_memory().total
    options = f"--model {tiny_model} --device cpu --grid 2x1,1x2 --memory-fraction {fraction:.4f}"
    done = subprocess.run(
        [*TOKENSPOOL, "sweep", *options.split(), "--prompts", prompts, "--out", tmp_path / "found"],
        capture_output=True,
        text=True,
        env=clean_environment()
        | {"TOKENSPOOL_REDIS_URL": running.url, "TOKENSPOOL_DATA_DIR": str(tmp_path / "data")},
    )
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    too_large, measured = found["results"]
    assert "--memory-fraction" in too_large["error"]
    assert (measured["error"], measured["clients"]) == (None, 2)
    assert measured["tokens_per_s"] > 0
    assert measured["peak_memory_bytes"] > 10**8
    assert found["recommended"]["command"].endswith("--devices cpu:2")
    assert found["recommended"]["command"] in done.stdout
    assert "2 of 2, 1x2" in done.stderr
    assert "<svg" in (tmp_path / "found.html").read_text()
    assert (running.client.dbsize(), (tmp_path / "data").exists()) == (0, False)


@pytest.mark.parametrize(
    ("arrivals_ms", "each_ms"),
    [
        ([0, 30, 60, 260], [30, 30, 200]),
        ([0, 0.01, 59.98, 59.99, 60, 159.99, 160], [19.997] * 3 + [50] * 2),
        ([5], []),
    ],
    ids=["singly", "in groups", "one token"],
)
def test_the_wait_for_a_group_of_tokens_is_divided_among_them(arrivals_ms, each_ms):
    times = time_per_token([each / 1000 for each in arrivals_ms])
    assert [1000 * each for each in times] == pytest.approx(each_ms, abs=0.001)


def trial(slots, rate, gap):
    return Trial(Arrangement(1, slots), Measured(slots, rate, 10, 20, gap, gap, 10**9, 0))


@pytest.mark.parametrize(("gap_ms", "slots"), [(500, 64), (100, 8), (5, None)])
def test_the_fastest_within_the_budget_is_recommended(gap_ms, slots):
    trials = [trial(1, 50, 20), trial(64, 900, 300), trial(8, 300, 40)]
    best = json.loads(Report("m", "0", [], "", Budget(1000, gap_ms), trials).as_json())[
        "recommended"
    ]
    assert (best and best["slots"]) == slots


def test_the_page_stands_alone_and_shows_names_as_text():
    trials, budget = [trial(8, 300, 40), Trial(Arrangement(4, 2), error="<b>")], Budget(1000, 30)
    page = Report("<script>", "cpu", [], "", budget, trials).as_html()
    assert not [part for part in ("<script", "<b>", "src=", "href=") if part in page]
    labels = {each.text for each in ElementTree.fromstring(draw_plots(trials, budget, None)).iter()}
    assert {"1x8", "300", "did not run", "budget"} <= labels


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--grid 4", "WORKERSxSLOTS"),
        ("--prompts nowhere.txt", "nowhere.txt"),
        ("--model ./no", "./no"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, cause, capsys):
    assert main(["sweep", "--device", "cpu", *options.split()]) == 2
    assert cause in capsys.readouterr().err
