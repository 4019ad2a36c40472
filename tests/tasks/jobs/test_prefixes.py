from hypothesis import given
from hypothesis import strategies as st

from tokenspool.tasks.jobs.prefixes import SHORTEST, hash_prefixes, prefix_lengths
from tokenspool.tasks.jobs.spec import JobSpec


@given(st.integers(SHORTEST, 10**6), st.integers(0, 10**5))
def test_a_prompt_and_its_continuation_share_a_length_near_its_end(tokens, added):
    shared = set(prefix_lengths(tokens)) & set(prefix_lengths(tokens + added))
    assert tokens - max(shared) < max(SHORTEST, 2 * added)
    assert len(prefix_lengths(tokens)) <= 3 * (tokens // SHORTEST).bit_length()


def test_a_hash_covers_the_key_and_every_token_before_its_length():
    def hashes(prompt, scope=""):
        return set(hash_prefixes(JobSpec(prompt, 1, cache_scope=scope)).split())

    prompt = list(range(128))
    shared = hashes(prompt) & hashes([*prompt[:70], 0, *prompt[71:]])
    assert {each.partition(":")[0] for each in shared} == {"32", "64"}
    assert not hashes(prompt, "alice") & hashes(prompt, "bob")


def test_short_prompts_and_embeddings_have_none():
    assert not hash_prefixes(JobSpec([1] * (SHORTEST - 1), 1))
    assert not hash_prefixes(JobSpec.of_inputs([[1] * 100]))
