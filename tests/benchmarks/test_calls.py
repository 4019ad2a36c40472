"""The benchmark of calls still runs. No time is judged here."""

import pytest

from benchmarks.calls.__main__ import main


@pytest.mark.slow
def test_each_case_gets_an_answer_and_a_row(redis_program, tiny_model, capsys):
    main(["lists", "dialects", "grammars", "inputs", "--quick", "--model", str(tiny_model)])
    names = {line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()}
    assert {"| a search's jobs", "| /api/chat, streamed", "| new tools, required"} <= names
    assert "| an image's megapixels" in names
