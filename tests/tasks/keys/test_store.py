import pytest

from tokenspool.tasks.keys.store import KeyConflictError, Keys, digest_of


def test_a_name_is_taken_until_its_key_is_revoked(bench):
    keys = Keys(bench.redis)
    secret, first = keys.create("alice", max_jobs=0)
    with pytest.raises(KeyConflictError, match="named"):
        keys.create("alice")
    assert keys.read().keys == [first]
    assert first.digest == digest_of(secret)

    revoked = keys.revoke(first)
    _, second = keys.create("alice")
    keys.revoke(first)  # A repeat must not free the name of its successor.
    with pytest.raises(KeyConflictError, match="named"):
        keys.create("alice")
    assert set(keys.read().keys) == {revoked, second}


def test_the_keys_are_sent_again_only_after_a_change(bench):
    keys = Keys(bench.redis)
    known = keys.read()
    assert keys.read(known) is known
    keys.create("alice")
    changed = keys.read(known)
    assert (len(changed.keys), changed.signing_secret) == (1, known.signing_secret)


def test_a_key_can_be_created_and_revoked_on_a_full_redis(real_bench, server):
    server.client.config_set("maxmemory", 1)
    keys = Keys(real_bench.redis)
    revoked = keys.revoke(keys.create("alice")[1])
    assert keys.read().keys == [revoked]
