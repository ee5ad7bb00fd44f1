"""`examples/generate.py` on a tiny local model."""

import runpy
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from transformers_compat.model_pairs import VOCABULARY_SIZE
from transformers_compat.optimized_pairs import make_stock_model

SCRIPT = Path(__file__).parents[3] / "examples" / "generate.py"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY_SIZE)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    make_stock_model("llama").save_pretrained(tmp_path)

    def run(*options):
        arguments = [tmp_path, "--prompt", "w5 w6 w7", "--tokens", 6, "--dtype", "float32", *options]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in (SCRIPT, *arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_streams_the_same_text_as_stock(run_example):
    lines = run_example()
    text = lines[lines.index("--- Treadle") + 1]
    assert len(text.split()) == 6
    assert text == lines[lines.index("--- stock transformers") + 1]


def test_a_format_reduces_the_reported_weight_memory(run_example):
    name, _, _, weight_ratio, _ = run_example("--format", "int8")[-1].split()
    assert name == "ratio"
    assert 0.25 < float(weight_ratio) < 0.5
