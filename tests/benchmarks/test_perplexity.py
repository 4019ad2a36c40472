"""The perplexity benchmark measures what transformers calls the loss."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import perplexity
from tests.workers.engine.rig import KERNEL_DIR


def test_the_table_has_the_original_s_loss_and_more_divergence_for_fewer_bits(tiny_model, capsys):
    perplexity.main(["--model", str(tiny_model), "--tokens", "64", "--kernel-dir", str(KERNEL_DIR)])
    lines = capsys.readouterr().out.splitlines()
    original, int8, int4, fp8 = ([cell.strip() for cell in line.split("|")] for line in lines[-4:])
    tokens = perplexity.passages(AutoTokenizer.from_pretrained(tiny_model), 64)
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(tiny_model)(tokens, labels=tokens).loss
    assert abs(float(original[3]) / loss.exp() - 1) < 1e-3
    assert 0 < float(int8[5]) < float(int4[5])
    assert float(int8[5]) < float(fp8[5])
