import pytest

from tokenspool.tasks.models.catalog import AmbiguousModelError, Catalog, UnknownModelError
from tokenspool.web.dialects.ollama.names import tagged, whole_name
from tokenspool.web.dialects.ollama.pulling import plan_pull
from tokenspool.web.http.request.errors import ApiError

NAMES = ("Org/Smol", "hf.co/a/b-GGUF:Q8_0", "llama3.2:latest", "/models/tiny", "x/twin", "y/twin")
CATALOG = Catalog({}, frozenset(NAMES), added=frozenset({"hf.co/a/b-GGUF:Q8_0", "llama3.2:latest"}))


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("smol:latest", "Org/Smol"),
        ("https://huggingface.co/org/smol", "Org/Smol"),
        ("a/b-GGUF:q8_0", "hf.co/a/b-GGUF:Q8_0"),
        ("llama3.2", "llama3.2:latest"),
        ("hf.co/x/twin:latest", "x/twin"),
    ],
)
def test_a_name_may_have_the_hubs_host_the_default_tag_and_any_case(asked, meant):
    assert whole_name(CATALOG, asked) == meant


def test_every_listed_name_means_its_model_and_another_tag_or_owner_means_none():
    assert tuple(whole_name(CATALOG, tagged(name)) for name in NAMES) == NAMES
    for name in ("Org/Smol:Q4_0", "other/Smol", "a/b-GGUF", ":latest"):
        with pytest.raises(UnknownModelError):
            whole_name(CATALOG, name)
    with pytest.raises(AmbiguousModelError):
        whole_name(CATALOG, "twin:latest")


@pytest.mark.parametrize(
    ("asked", "name", "source"),
    [
        ("hf.co/c/d:latest", "hf.co/c/d", "c/d"),
        ("hf.co/c/d-GGUF", "hf.co/c/d-GGUF", "c/d-GGUF:Q4_K_M"),
        ("c/d:file.gguf", "c/d:file.gguf", "c/d:file.gguf"),
        ("a/b-GGUF:Q8_0", "hf.co/a/b-GGUF:Q8_0", "a/b-GGUF:Q8_0"),
        ("hf.co/Org/Smol", "Org/Smol", None),
        ("llama3.2", "llama3.2:latest", None),
    ],
)
def test_a_pull_fetches_a_hubs_name_unless_the_operator_has_set_that_model_up(asked, name, source):
    assert plan_pull(CATALOG, asked) == (name, source)


@pytest.mark.parametrize(
    "asked",
    [
        "qwen3:8b",
        "library/qwen3",
        "registry.ollama.ai/library/qwen3",
        "/etc/model",
        "../a",
        "a/b/c",
    ],
)
def test_a_pull_of_ollamas_library_or_of_a_folder_says_what_to_use(asked):
    with pytest.raises(ApiError, match=r"Pull hf\.co/OWNER/REPO"):
        plan_pull(CATALOG, asked)
