import pytest

from tokenspool.errors import StartError
from tokenspool.tasks.archive.binding import prepare_archive


def test_a_store_takes_no_empty_or_other_database_for_its_own_until_told_to_forget_it(
    real_bench, database_url, tmp_path
):
    redis, other = real_bench.redis, f"sqlite:///{tmp_path}/other.db"
    _, other_id = prepare_archive(redis, other)
    with pytest.raises(StartError, match=f"is (empty|missing).*--forget-archive {other_id}"):
        prepare_archive(redis, database_url)
    with pytest.raises(StartError, match=f"moved jobs to the database at {other}"):
        prepare_archive(redis, "none")
    _, own_id = prepare_archive(redis, database_url, forget=other_id)
    # The option may stay set, since it names the archive that it gives up.
    with pytest.raises(StartError, match=f"holds another archive.*{own_id}"):
        prepare_archive(redis, other, forget=other_id)
    assert prepare_archive(redis, database_url, forget=other_id) == (database_url, own_id)


def test_a_process_with_no_url_finds_the_stores_sqlite_file_on_its_host(real_bench, tmp_path):
    assert prepare_archive(real_bench.redis, "") == ("", "")
    used = prepare_archive(real_bench.redis, f"sqlite:///{tmp_path}/a.db")
    assert prepare_archive(real_bench.redis, "") == used
    (tmp_path / "a.db").unlink()
    with pytest.raises(StartError, match="give its --database-url"):
        prepare_archive(real_bench.redis, "")


def test_a_database_that_is_away_stops_only_the_first_start_and_shows_no_password(
    real_bench, postgres, tmp_path
):
    away = f"postgresql://me:secret@/jobs?host={tmp_path}"
    with pytest.raises(StartError, match="cannot use the database") as refusal:
        prepare_archive(real_bench.redis, away)
    assert "secret" not in str(refusal.value)
    _, archive_id = prepare_archive(real_bench.redis, postgres.new_schema("away"))
    assert prepare_archive(real_bench.redis, away) == (away, archive_id)
