"""How the built-in source starts: what it serves, what it advises, and where it retreats."""

import ast
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import WORDS, save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import KERNEL_DIR
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.checkpoints.files import find_model
from tokenspool.workers.engine import source as builtin
from tokenspool.workers.engine.loading import opening
from tokenspool.workers.engine.models.fused import FusedModel
from tokenspool.workers.engine.source import BuiltinSource

SMALL = {"device": "cpu", "threads": 1, "concurrency": 2, "step_tokens": 16}


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """Each start collects garbage four times, through all of torch and transformers."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def start(folder, **options):
    settings = WorkerSettings(model=str(folder), kernel_dir=str(KERNEL_DIR), **SMALL | options)
    return BuiltinSource(find_model(settings.model), settings)


def generate(source, prompt=(5, 6, 7)):
    source.add(source.prepare(0, JobSpec(list(prompt), 8, ignore_eos=True), [], 0))
    tokens = []
    while source.busy:
        tokens += [each.token for each in source.step()]
    return tokens


def test_an_adapter_is_a_model_of_its_own_with_its_base_s_tokenizer(tiny_model, tmp_path):
    base, tuned = start(tiny_model), start(save_tiny_adapter(tmp_path, tiny_model))
    assert generate(tuned) != generate(base)
    revision = base.model.identity.weights
    assert replace(tuned.model.identity, weights=revision) == base.model.identity
    assert tuned.model.identity.weights != revision


def test_a_gguf_file_is_its_checkpoint_s_model_and_each_quantization_another(tmp_path):
    original, sources = start(save_tiny_model(tmp_path)), {}
    for kind in ("F32", "Q8_0", "Q4_0"):
        sources[kind] = start(save_as_gguf(tmp_path, tmp_path / "m.gguf", lambda _, k=kind: k))
    assert generate(sources["F32"]) == generate(original)
    assert sources["F32"].model.name.chat_template == original.model.name.chat_template
    assert len(generate(sources["Q4_0"])) == 8
    assert [each.report()["quantization"] for each in sources.values()] == [None, "Q8_0", "Q4_0"]
    assert len({each.model.queue for each in sources.values()}) == 3


def test_a_gguf_file_is_refused_for_its_type_or_on_a_gpu(tmp_path, monkeypatch):
    def refusal(kind):
        folder = save_tiny_model(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64)
        file = save_as_gguf(folder, tmp_path / "m.gguf", lambda _: kind)
        with pytest.raises(StartError) as raised:
            start(file)
        return str(raised.value)

    assert "and not in one of" in refusal("TQ2_0")
    monkeypatch.setattr(builtin, "choose_devices", lambda _: [torch.device("cuda:1")])
    monkeypatch.setattr(builtin, "check_devices", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert refusal("Q8_0").endswith("only on a CPU (--devices cpu)")


def test_an_adapter_s_own_tokenizer_and_template_come_first(tiny_model, tmp_path):
    trained = save_tiny_model(tmp_path / "trained", chat_template="its own")
    unwanted = shutil.ignore_patterns("config.json", "model.safetensors")
    folder = shutil.copytree(trained, tmp_path / "lora", ignore=unwanted)
    assert start(save_tiny_adapter(folder, tiny_model)).model.name.chat_template == "its own"


@pytest.mark.slow
def test_a_model_with_only_a_tokenizer_model_is_served(tmp_path):
    import sentencepiece

    save_tiny_model(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS.split() * 3),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            num_threads=1,
            minloglevel=2,
        )
    source, text = start(tmp_path), "the small cat said héllo"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    tokenizer = Tokenizer.from_str(source.model.identity.tokenizer)
    assert tokenizer.encode(text, add_special_tokens=False).ids == expected
    assert len(generate(source, expected)) == 8


def test_each_quantization_has_a_queue_of_its_own_and_generates(tiny_model):
    sources = [start(tiny_model, quantize=each) for each in (None, "int8", "int4")]
    assert len({source.model.queue for source in sources}) == 3
    assert [source.report()["quantization"] for source in sources] == [None, "int8", "int4"]
    assert [len(generate(source)) for source in sources] == [8] * 3
    with pytest.raises(StartError, match="--quantize is for the built-in engine"):
        WorkerSettings(engine="vllm", quantize="int4")


@pytest.mark.parametrize(
    ("forward", "kernels", "is_slow"),
    [
        ("fused", "triton with graphs", False),
        ("fused", "plain torch", True),
        ("transformers", "triton", True),
    ],
)
def test_a_model_that_is_slow_on_a_gpu_gets_a_warning(
    tiny_model, monkeypatch, caplog, forward, kernels, is_slow
):
    devices = [torch.device("cuda:1"), torch.device("cuda:2")]
    model = SimpleNamespace(name=forward, kernels=SimpleNamespace(name=kernels, device=devices[0]))
    monkeypatch.setattr(opening, "load_from", lambda *_: opening.LoadedModel(model, 64, 300, (), 0))
    opening.prepare_model(tiny_model, WorkerSettings(model=str(tiny_model)), devices, 1)
    assert ("will be slow here" in caplog.text) == is_slow


def limit_pool(monkeypatch, max_pages):
    allocate = FusedModel.allocate

    def limited(model, pages, window_pages=None):
        if pages > max_pages:
            raise torch.OutOfMemoryError("CUDA out of memory")
        allocate(model, pages, window_pages)

    monkeypatch.setattr(FusedModel, "allocate", limited)


def test_a_pool_that_no_longer_fits_gives_way_to_a_smaller_one(tiny_model, monkeypatch, caplog):
    limit_pool(monkeypatch, 220)
    source = start(tiny_model)
    assert "Memory ran out for a KV pool of 4,096 tokens; trying 3,680" in caplog.text
    assert source.report()["kv_tokens"] == 3312
    assert len(generate(source)) == 8


@pytest.mark.parametrize("options", [{"kv_tokens": 2048}, {"context": 1024, "concurrency": 1}])
def test_a_size_that_was_asked_for_is_refused_rather_than_cut(tiny_model, monkeypatch, options):
    limit_pool(monkeypatch, 60)
    with pytest.raises(StartError, match=r"Memory ran out for a KV pool .* lower --kv-tokens"):
        start(tiny_model, **options)


def test_a_kernel_that_fails_to_compile_after_the_self_check_gives_its_reason(
    tiny_model, monkeypatch
):
    from triton.compiler.errors import CompilationError

    source, forward = start(tiny_model), FusedModel.forward

    def only_for_the_self_check(model, batch):
        if len(batch.tokens) in (3, 16):
            raise CompilationError("x = y", ast.parse("x = y").body[0], "no such layout")
        return forward(model, batch)

    monkeypatch.setattr(FusedModel, "forward", only_for_the_self_check)
    line = "Triton cannot build a kernel: no such layout; try --kernels plain"
    with pytest.raises(StartError, match=line):
        start(tiny_model)
    with pytest.raises(RuntimeError, match=line):
        generate(source)


def test_a_kernel_that_ends_the_cuda_context_is_refused_in_one_line(tiny_model, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access\nCUDA kernel errors")

    monkeypatch.setattr(builtin, "choose_devices", lambda _: [torch.device("cuda:0")])
    monkeypatch.setattr(builtin, "check_devices", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(opening, "load_from", fail)
    with pytest.raises(StartError, match=r"^cuda:0 failed: .*illegal memory access; try --kernels"):
        start(tiny_model)


def test_a_windowed_model_is_served_from_two_pools(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=20)
    source = start(folder)
    assert source.report()["kv_bytes"] == (2 * 48 + 16) * 512
    assert len(generate(source, [9] * 300)) == 8
    assert source.report()["kv_tokens_used"] == 0
