"""A worker's start with a vision tower: its offer, its memory, and what leaves it with text."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.tiny_models import save_tiny_adapter
from tests.workers.engine.loading.test_snapshot import cache  # noqa: F401
from tests.workers.engine.rig import tokens_of
from tests.workers.engine.test_source_start import _no_collection, generate, start  # noqa: F401
from tests.workers.engine.vision.rig import FILES, noise
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.vision import footprint as image_footprint

CAT = noise(70, 41)


def run(source, spec):
    source.add(source.prepare(0, spec, [], 0, 0, FILES.__getitem__))
    results = []
    while source.busy:
        results += source.step()
    return tokens_of(results)


@pytest.fixture
def copy(folder_of, tmp_path):
    return shutil.copytree(folder_of("gemma3"), tmp_path / "copy")


def test_a_worker_from_a_snapshot_takes_images_too(cache, folder_of, seeing):  # noqa: F811
    rig = seeing("qwen2_5_vl")
    spec = rig.spec("{} it", [CAT])
    first, second = (cache.start(folder_of("qwen2_5_vl")) for _ in range(2))
    assert cache.loads == 1
    assert (first.model, first.offer) == (second.model, second.offer)
    assert "images" in second.offer.abilities
    assert run(second, spec) == tokens_of(rig.alone(spec))
    assert second.report()["images_encoded"] == 1


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_a_model_that_is_quantized_at_load_takes_images(folder_of, seeing, family):
    spec = seeing(family).spec("{} it", [CAT], 1)
    source = start(folder_of(family), quantize="int8")
    assert run(source, spec) == tokens_of(seeing(family).alone(spec))


def test_a_plan_and_a_worker_count_the_tower_and_its_identity_does_not(copy, caplog):
    caplog.set_level("INFO")
    seeing, planned = start(copy), footprint.of_model(str(copy), None, "auto")
    (copy / "preprocessor_config.json").unlink()
    blind, planned_blind = start(copy), footprint.of_model(str(copy), None, "auto")
    assert seeing.model.queue == blind.model.queue
    assert generate(seeing) == generate(blind)
    assert "images" not in blind.offer.abilities
    assert caplog.text.count("+ images ") == 1
    stored = load_file(copy / "model.safetensors")
    tower = sum(each.nbytes for name, each in stored.items() if "language_model" not in name)
    added = seeing.report()["weights_bytes"] - blind.report()["weights_bytes"]
    assert added == planned.weights_bytes - planned_blind.weights_bytes
    assert added == pytest.approx(tower, rel=0.02)
    assert planned.image_bytes(True, 2048) > planned_blind.image_bytes(True, 2048) == 0


def lose_a_weight(folder, monkeypatch):
    stored = load_file(folder / "model.safetensors")
    del stored[next(name for name in stored if "fc1.weight" in name)]
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def lack_memory(folder, monkeypatch):
    monkeypatch.setattr(image_footprint, "CACHE_BYTES", 2**50)
    return folder


def spoil_the_processor(folder, monkeypatch):
    (folder / "preprocessor_config.json").write_text("{")
    return folder


def leave_the_fused_pass(folder, monkeypatch):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["hidden_activation"] = "gelu"
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tune_the_tower(folder, monkeypatch):
    module = "model.language_model.layers.0.self_attn.o_proj"
    file = (
        save_tiny_adapter(folder.parent / "a", folder, module=module) / "adapter_model.safetensors"
    )
    own = load_file(file)
    more = {name.replace("language_model", "vision_tower"): t.clone() for name, t in own.items()}
    save_file(own | more, file)
    return file.parent


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lose_a_weight, "its vision tower lacks 1 weights"),
        (lack_memory, "does not fit"),
        (spoil_the_processor, "its files are unusable"),
        (leave_the_fused_pass, "has no fused forward pass"),
        (tune_the_tower, "adapter changes the vision tower"),
    ],
)
def test_a_worker_that_cannot_take_images_says_why_and_serves_text(
    copy, seeing, spoil, reason, monkeypatch, caplog
):
    source = start(spoil(copy, monkeypatch))
    assert reason in caplog.text
    assert "images" not in source.offer.abilities
    assert len(generate(source)) == 8
    with pytest.raises(ValueError, match="takes no images"):
        run(source, seeing("gemma3").spec("{} it", [CAT]))


def test_qwen_s_config_is_read_as_the_hub_has_it(folder_of, seeing, tmp_path):
    """There the text model's fields are at the top, and its RoPE is of the type `mrope`."""
    folder = shutil.copytree(folder_of("qwen2_5_vl"), tmp_path / "flat")
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": rope["rope_theta"]}))
    spec = seeing("qwen2_5_vl").spec("{} it", [CAT])
    assert run(start(folder), spec) == tokens_of(seeing("qwen2_5_vl").alone(spec))
