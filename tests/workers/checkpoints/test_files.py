"""Finding, fetching and digesting a model's files, with a hub of our own on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, snapshot_download

from tests.tiny_models import save_tiny_adapter
from tokenspool.errors import StartError
from tokenspool.workers.checkpoints.files import (
    base_of,
    fetch_weights,
    find_config,
    find_model,
    revision_of,
)

COMMIT = "c" * 40
SHARDS = {f"model-0000{n}-of-00002.safetensors": b"shard %d" % n for n in (1, 2)}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
FILES = {"config.json": b"{}", "model.safetensors.index.json": INDEX, **SHARDS}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


# What the first release made of FILES. Jobs that wait in a store are bound to it.
DIGEST = sha256(" ".join(map(sha256, [b"{}", *SHARDS.values()])).encode())[:24]


class Hub(BaseHTTPRequestHandler):
    """Lists and serves `server.repos`. A file without content is refused."""

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        files = self.server.repos["/".join(parts[1:3])]
        status, body, headers = 200, files.get(parts[-1]), {"X-Repo-Commit": COMMIT}
        if parts[3] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content or b"?"), "oid": "0"}
                for name, content in files.items()
            ]
            body = json.dumps(entries).encode()
        elif parts[3] == "revision":
            body = json.dumps({"id": "/".join(parts[1:3]), "sha": COMMIT}).encode()
        elif parts[-1] not in files:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif body is None:
            status, headers["X-Error-Message"] = 403, "Your storage quota is used up"
        body = body or b""
        self.send_response(status)
        for name, value in (headers | {"ETag": sha256(body), "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def repos(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url, server.repos = f"http://127.0.0.1:{server.server_port}", {"org/base": dict(FILES)}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.repos
        server.shutdown()


def fetch(model):
    folder = find_config(str(model))
    fetch_weights(str(model), folder)
    return folder


def folder_with(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", [*SHARDS, "model.safetensors.index.json", "tokenizer.json"])
def test_a_file_that_the_hub_refuses_gives_the_hub_s_reason(repos, name):
    repos["org/base"][name] = None
    with pytest.raises(StartError, match=f"403 for {name}: Your storage quota is used up$"):
        fetch("org/base")


def test_out_of_the_hub_s_reach_a_whole_copy_serves_and_a_part_does_not(repos, monkeypatch):
    folder = fetch("org/base")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/base") == folder
    (folder / max(SHARDS)).unlink()
    with pytest.raises(StartError, match="org/base"):
        fetch("org/base")


def test_a_folder_that_lacks_a_shard_names_it(tmp_path):
    (folder_with(tmp_path / "model", FILES) / max(SHARDS)).unlink()
    with pytest.raises(StartError, match=f"lacks {max(SHARDS)}"):
        fetch(tmp_path / "model")


def test_equal_weights_have_one_digest_wherever_they_are_and_whatever_copies_they_have(
    repos, tmp_path
):
    repos["org/base"]["consolidated.safetensors"] = b"the same again"
    folders = [folder_with(tmp_path / "plain", FILES), fetch("org/base")]
    folders.append(folder_with(tmp_path / "clone", repos["org/base"]))
    assert [revision_of(each) for each in folders] == [DIGEST] * 3


def test_weights_that_came_by_xet_are_not_read_again(repos, tmp_path):
    folder = fetch("org/base")
    (shared := tmp_path / "cache/blobs/ab").mkdir(parents=True)
    for number, name in enumerate(SHARDS):
        blob, by_xet_hash = (folder / name).resolve(), shared / f"ab{number:062}"
        by_xet_hash.write_bytes(b"reading this would change the digest")
        blob.unlink()
        blob.symlink_to(f"../../blobs/ab/{by_xet_hash.name}")
    assert revision_of(folder) == DIGEST


def test_a_place_with_gguf_files_is_refused_with_a_choice_that_works(repos, tmp_path):
    repos["org/small"] = {f"small-{kind}.gguf": kind.encode() for kind in ("F16", "Q4_K_M", "Q8_0")}
    for model in (folder_with(tmp_path / "small", repos["org/small"]), "org/small"):
        with pytest.raises(StartError, match="is in GGUF; choose a file") as refusal:
            find_model(str(model))
        assert find_model(str(refusal.value).split()[-1]).read_bytes() == b"Q4_K_M"
    assert find_model("org/small:q8_0").read_bytes() == b"Q8_0"


def test_a_file_is_taken_for_gguf_by_its_name_or_its_first_bytes(tmp_path):
    folder_with(tmp_path / "m", {"a.gguf": b"<html>", "blob": b"GGUF", "model.safetensors": b"{}"})
    for name in ("a.gguf", "blob"):
        assert find_model(str(tmp_path / "m" / name)) == tmp_path / "m" / name
    with pytest.raises(StartError, match="is not a folder"):
        find_model(str(tmp_path / "m/model.safetensors"))


def test_an_adapter_s_digest_follows_its_weights_its_scale_and_its_base(tmp_path):
    base = folder_with(tmp_path / "base", FILES)
    other_base = folder_with(tmp_path / "other", FILES | {min(SHARDS): b"retrained"})
    shutil.copytree(base, tmp_path / "moved")
    variants = {
        "first": {"base": base},
        "the same": {"base": "../moved", "lora_dropout": 0.1},
        "weights": {"base": base, "seed": 1},
        "scale": {"base": base, "lora_alpha": 9},
        "its base": {"base": other_base},
    }
    first, same, *others = (
        revision_of(save_tiny_adapter(tmp_path / name, **each)) for name, each in variants.items()
    )
    assert first == same
    assert len({first, *others, DIGEST}) == 5


@pytest.mark.parametrize("beside", [{}, {"config.json": b"{ }"}], ids=["alone", "with a config"])
def test_an_adapter_on_the_hub_brings_its_base(repos, tmp_path, monkeypatch, beside):
    local = save_tiny_adapter(tmp_path / "lora", "org/base")
    repos["org/lora"] = files_in(local) | beside
    folder = fetch("org/lora")
    assert files_in(base_of(folder).folder) == FILES
    assert revision_of(folder) == revision_of(local) != DIGEST
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/lora") == folder


def test_an_adapter_beside_full_weights_is_refused_wherever_they_are(repos, tmp_path):
    both = FILES | files_in(save_tiny_adapter(tmp_path / "lora", "org/base"))
    repos["org/both"] = repos["org/cached"] = both
    snapshot_download("org/cached", ignore_patterns="adapter_config.json")
    for model in (folder := folder_with(tmp_path / "both", both), "org/both", "org/cached"):
        with pytest.raises(StartError, match=r"both an adapter and full weights.*adapter_config"):
            find_model(str(model))
    (folder / "adapter_config.json").unlink()
    assert base_of(fetch(folder)) is None


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ("/no/such/folder", "base_model_name_or_path in .*adapter_config.json.* is not a folder"),
        ("../lora", "is an adapter too"),
        ("", "has no base_model_name_or_path"),
    ],
)
def test_an_adapter_without_a_usable_base_says_where_that_is_named(tmp_path, base, cause):
    with pytest.raises(StartError, match=cause):
        fetch(save_tiny_adapter(tmp_path / "lora", base))
