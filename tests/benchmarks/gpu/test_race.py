"""The GPU's race, tried on a CPU."""

import json
import random
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import load, takeover
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.race import Race, Result
from benchmarks.gpu.rows import ROWS, Rate, name_of, pick
from benchmarks.gpu.servers import in_groups
from benchmarks.gpu.workloads import CROWD, EDIT, SHEET, Request
from benchmarks.rig import ROOT
from tokenspool.workers.engine.drafts.draft import MAX_DRAFT_TOKENS
from tokenspool.workers.engine.drafts.lookup import Lookup

VOCABULARY = 151_936


@pytest.mark.slow
def test_the_tiny_race_runs_every_row_but_fp8_and_races_a_peer(peer, tmp_path, capsys):
    file = tmp_path / "figures.json"
    assert main(["--tiny", "--json", str(file), "--peer", f"other={peer.url}/v1"]) == 0
    rows = {each["row"]: each for each in json.loads(file.read_text())["rows"]}
    assert list(rows) == [name_of(row) for row in ROWS if not row.server.quantize]
    assert rows.pop("pair/takeover")["notes"][0].startswith("the same 4,000 tokens")
    assert all(each["rate"] > 0 for each in rows.values())
    assert "of drafts accepted" in rows["8B-drafts/edit"]["notes"][-1]
    assert [name for name in rows if rows[name]["peers"]] == ["small/crowd", "small/labels"]
    said = capsys.readouterr().out
    assert (said.count("drafts: off, exact: "), "The race took" in said) == (3, True)


@pytest.mark.slow
def test_a_server_or_a_row_that_fails_loses_no_other_row(tmp_path):
    good = pick(["small/crowd"])[0].shrunk()
    no_server = replace(good, server=replace(good.server, name="odd", quantize="odd"))
    too_long = replace(good, workload=replace(good.workload, own_tokens=9000))
    race = Race(torch.device("cpu"), tmp_path, 1, {})
    race.run([no_server, too_long, good])
    first, second, third = race.results
    assert "--quantize" in first.error
    assert "400" in second.error
    assert (third.error, third.rate > 0) == (None, True)


@pytest.mark.parametrize(
    ("found", "shown"),
    [
        ({"rate": 12_000}, "12,000 12,000 tokens/s met"),
        ({"rate": 11_999, "peers": {"vllm": 10_222}}, "11,999 12,000 tokens/s MISSED vllm 10,222"),
        ({"error": "it broke"}, "12,000 tokens/s FAILED it broke"),
    ],
)
def test_a_figure_is_printed_beside_its_target(found, shown):
    assert " ".join(str(Result(*pick(["8B/crowd"]), **found)).split()) == f"8B/crowd {shown}"


def test_the_docs_give_each_row_its_target():
    lines = (ROOT / "docs/reference/gpu-performance.md").read_text().splitlines()
    for row in [each for each in ROWS if isinstance(each, Rate)]:
        (line,) = [each for each in lines if f"| `{name_of(row)}`" in each]
        assert line.endswith(f"| {row.target:,} |")


def test_rows_are_picked_by_their_name_or_either_half_of_it():
    picked = [*map(name_of, pick(["team", "pair", "small/batch"]))]
    assert picked == ["8B/team", "small/batch", "experts/team", "pair/takeover"]


@pytest.mark.parametrize(("gigabytes", "sizes"), [(82, [3, 3]), (24, [1] * 6)])
def test_servers_start_together_where_they_fit_the_card(gigabytes, sizes):
    groups = in_groups({row.server for row in ROWS}, gigabytes * 10**9)
    assert [*map(len, groups)] == sizes


def test_a_sheet_shares_its_prefix_within_a_round_only():
    dice = random.Random(0)
    rounds = [replace(SHEET, requests=3).draw("m", VOCABULARY, dice) for _ in range(2)]
    prompts = [tuple(each.body["prompt"]) for requests in rounds for each in requests]
    assert (len({each[:4000] for each in prompts}), len(set(prompts))) == (2, 6)


def test_lookup_makes_as_many_tokens_a_step_of_the_edit_as_of_a_real_one():
    made = steps = 0
    for body, _ in EDIT.draw("m", VOCABULARY, random.Random(0)):
        tokens, end = body["prompt"], body["prompt"][-1] + body["max_tokens"]
        lookup, made = Lookup(tokens), made + body["max_tokens"]
        while tokens[-1] < end:
            steps += 1
            for guess in [*lookup.draft(MAX_DRAFT_TOKENS).tokens, None]:
                tokens.append(tokens[-1] + 1)
                if guess != tokens[-1]:
                    break
    assert made / steps == pytest.approx(4.7, abs=0.3)


def test_every_request_is_sent_once_and_a_short_answer_gives_no_rate(peer):
    work, dice = CROWD.shrunk(), random.Random(0)
    requests = work.draw("small", VOCABULARY, dice)
    timing = load.stream(peer.url, requests, work.clients)
    assert sorted(each["prompt"] for each in peer.bodies) == sorted(
        b["prompt"] for b, _ in requests
    )
    assert 0 < timing.first_token_ms < 1000 * timing.seconds
    with pytest.raises(load.RaceError, match="tokens ended with"):
        load.stream(peer.url, work.draw("other", VOCABULARY, dice), work.clients)


def test_an_edit_with_another_text_gives_no_rate(peer):
    body = {"model": "small", "max_tokens": 2}
    load.stream(peer.url, [Request(body, " a a")], 1)
    with pytest.raises(load.RaceError, match="did not write the answer"):
        load.stream(peer.url, [Request(body, " a b")], 1)


def test_a_takeover_that_changes_a_token_fails(monkeypatch):
    def generate(running, length, kill):
        return takeover.Output([1, 2, 3 + kill, 5], 0.5)

    monkeypatch.setattr(takeover, "_generate", generate)
    with pytest.raises(load.RaceError, match="differs from token 3 of 4"):
        takeover.check_takeover(None, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--only 9B", "'9B' is no row"),
        ("--only 8B-fp8", "FP8 needs a GPU"),
        ("--peer vllm", "NAME=URL"),
        ("--only 8B --peer vllm={url}", "must serve its model as one of 8B"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, cause, peer, capsys):
    assert main(["--tiny", *options.format(url=peer.url).split()]) == 2
    assert cause in capsys.readouterr().out
