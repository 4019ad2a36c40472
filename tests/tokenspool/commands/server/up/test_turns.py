import math
from collections import Counter

import pytest

from tokenspool.commands.server.up.turns import Replica, Want, next_moves


def loaded(model, share, idle_since=None, turn_ends=0, devices=(0,), **more):
    state = {"state": "serving", "idle_since": idle_since, "turn_ends": turn_ends} | more
    return Replica(model, frozenset(devices), share, 0.9, **state)


def wanted(model, share, since=0, want=Want.FIRST, devices=(0,)):
    return Replica(model, frozenset(devices), share, 0.9, want=want, wanted_since=since)


def moves(*replicas, now=100):
    found = []
    for replica, victims in next_moves(replicas, now):
        found.append((replica.model, *sorted(replica.devices), *sorted(v.model for v in victims)))
        replica.state = replica.state if victims else "starting"
    return found


def test_memory_comes_first_from_the_model_that_has_been_idle_longest():
    present = loaded("busy", 0.3), loaded("recent", 0.3, 90), loaded("old", 0.3, 10)
    assert moves(*present, wanted("new", 0.3)) == [("new", 0, "old")]
    assert moves(*present, wanted("new", 0.6)) == [("new", 0, "old", "recent")]


def test_a_model_whose_memory_would_not_help_stays():
    present = loaded("small", 0.1, 10), loaded("large", 0.8, 90)
    assert moves(*present, wanted("new", 0.7)) == [("new", 0, "large")]


def test_a_model_keeps_its_turn_while_it_is_busy_or_between_two_jobs():
    for idle_since, expected in [(None, []), (99.9, []), (98, [("new", 0, "old")])]:
        assert moves(loaded("old", 0.9, idle_since, 200), wanted("new", 0.9)) == expected
    assert moves(loaded("old", 0.9, None, 100), wanted("new", 0.9)) == [("new", 0, "old")]


def test_a_further_replica_never_takes_a_busy_model_s_memory_and_a_spare_one_nobody_s():
    assert moves(loaded("busy", 0.9), wanted("new", 0.9, want=Want.MORE)) == []
    assert moves(loaded("idle", 0.9, 0), wanted("new", 0.9, want=Want.MORE)) == [("new", 0, "idle")]
    assert moves(loaded("idle", 0.9, 0), wanted("new", 0.9, want=Want.SPARE)) == []


def test_of_two_gpus_a_model_takes_one_and_the_one_that_costs_least():
    choices = [wanted("new", 0.9, devices=[each]) for each in (0, 1)]
    assert moves(loaded("idle", 0.9, 0), *choices) == [("new", 1)]
    choices[1].state = "stopped"
    twin = loaded("twin", 0.9, devices=[1], has_twin=True)
    assert moves(loaded("only", 0.9), twin, *choices) == [("new", 1, "twin")]


def test_a_model_that_spreads_over_gpus_gets_them_all_and_none_passes_it_meanwhile():
    present = loaded("a", 0.9, 0), loaded("b", 0.9, turn_ends=150, devices=[1])
    waiting = wanted("wide", 0.9, 1, devices=[0, 1]), wanted("later", 0.9, 2)
    assert moves(*present, *waiting) == []
    assert moves(*present, *waiting, now=150) == [("wide", 0, 1, "a", "b")]


def test_memory_that_is_being_freed_goes_to_the_model_that_it_is_freed_for():
    leaving = loaded("leaving", 0.4, state="stopping")
    assert moves(leaving, wanted("large", 0.9, 1), wanted("small", 0.4, 2)) == [
        ("large", 0, "leaving")
    ]


@pytest.mark.parametrize(
    ("loads", "trickles"),
    [
        ({"a": 2, "b": 2}, ""),
        ({"a": 1, "b": 60}, ""),
        ({"a": 1, "b": 20}, "b"),
        (dict.fromkeys("abc", 3), ""),
    ],
)
def test_busy_models_take_turns_and_swap_for_under_a_fifth_of_the_time(loads, trickles):
    """One that trickles has a moment's work at each turn, and a new job as soon as it has left."""
    replicas, served, swapping, seconds = [wanted(m, 0.9) for m in loads], Counter(), 0, 3000
    for now in (tick / 2 for tick in range(2 * seconds)):
        for each in replicas:
            if each.state == "stopping":
                each.state, each.wanted_since, each.idle_since = "stopped", now, None
            elif each.state == "starting" and now >= each.swap_began + loads[each.model]:
                each.state, each.idle_since = "serving", now if each.model in trickles else None
                each.end_swap(now)
                served[each.model] += 1
        for replica, victims in next_moves(replicas, now):
            replica.begin_swap(victims, now)
            for each in victims or [replica]:
                each.state = "stopping" if victims else "starting"
        swapping += 0.5 * all(each.state != "serving" for each in replicas)
    assert swapping / seconds < 0.2
    assert min(served[model] for model in loads) >= math.floor(
        seconds / 7 / (sum(loads.values()) + 3)
    )
