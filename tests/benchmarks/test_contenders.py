from benchmarks.contenders import with_engine
from benchmarks.workloads import Workload
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model


def test_the_bare_engine_runs_a_gguf_file(tmp_path):
    file = save_as_gguf(save_tiny_model(tmp_path / "model"), tmp_path / "model.gguf")
    work = Workload(clients=2, requests=3, own_words=4, output_tokens=5)
    answers = with_engine(str(file), "auto")(work, work.prompts("seed"), {"temperature": 0})
    assert [answer.tokens for answer in answers] == [5, 5, 5]
