from tokenspool.commands.client.batch.sample import seconds_per_row, tell_estimate
from tokenspool.tables.batch.outcomes import Entry


def test_the_pace_counts_rows_that_ran_together_once_and_leaves_out_waits():
    spans = [[1000, 1004], [1001, 1003], [1002, 1006], [5000, 5002]]
    entries = [Entry(0, 1, "", True, False, {"span": span}) for span in spans]
    assert seconds_per_row(entries, clocked=99) == 2
    assert seconds_per_row([Entry(0, 1, "", True, False, {"output": ""})], clocked=99) == 99


def test_a_sample_that_leaves_slots_idle_gives_a_range(capsys):
    tell_estimate(7200, 1000, sampled=16, slots=16)
    tell_estimate(7200, 1000, sampled=4, slots=16)
    full, partial = capsys.readouterr().err.splitlines()
    assert full.endswith("1,000 rows would take about 2.0 h.")
    assert "may cut that to 30 min; --sample 32" in partial
