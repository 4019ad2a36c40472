from contextlib import closing

import pytest

from tokenspool.commands.client.batch.journal import Journal
from tokenspool.commands.client.batch.results import replacing


@pytest.fixture
def put(tmp_path):
    """Write results, and return the folder's files."""

    def write(text):
        with (
            closing(Journal(out := tmp_path / "out.csv")) as journal,
            replacing(out, journal) as file,
        ):
            file.write(text.encode())
        files = (each for each in tmp_path.iterdir() if each.suffix != ".progress")
        return {each.name: each.read_text() for each in files}

    return write


def test_results_that_nobody_touched_are_replaced(put):
    put("first")
    assert put("second") == {"out.csv": "second"}


def test_edits_stay_until_there_is_news_and_are_then_set_aside(put, tmp_path, capsys):
    put("first")
    (tmp_path / "out.csv").write_text("mended")
    assert put("first") == {"out.csv": "mended"}
    assert put("second") == {"out.csv": "second", "out.edited-1.csv": "mended"}
    (tmp_path / "out.csv").write_text("mended again")
    assert set(put("third").values()) == {"third", "mended", "mended again"}
    assert "is set aside as" in capsys.readouterr().err


def test_a_file_that_no_run_is_known_to_have_written_is_set_aside(put, tmp_path):
    (tmp_path / "out.csv").write_text("a week's work")
    assert put("first") == {"out.csv": "first", "out.edited-1.csv": "a week's work"}
