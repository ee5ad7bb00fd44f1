"""`examples/finetune_lora.py` on tiny local models."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from examples import finetune_lora
from transformers_compat.model_pairs import make_model_pair, record_calls
from transformers_compat.quantized_checkpoints import read_tensors, write_checkpoint


def write_tokenizer(directory):
    vocabulary = {chr(32 + index): index for index in range(95)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token=" "))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_moe"])
def test_loss_falls_and_adapter_is_saved(name, tmp_path, monkeypatch, capsys):
    if name == "llama":
        make_model_pair(name)[0].save_pretrained(tmp_path)
    else:
        write_checkpoint(tmp_path, name)
    write_tokenizer(tmp_path)
    dequantize_calls = record_calls(monkeypatch, "dequantize_tensor")
    adapter = tmp_path / "adapter"
    assert finetune_lora.main([str(tmp_path), "--steps", "4", "--output-directory", str(adapter)]) == 0
    assert "4/4" in capsys.readouterr().err
    assert all(tensor.any() and "lora_" in key for key, tensor in read_tensors(adapter).items())
    assert dequantize_calls == []


def test_empty_text_is_rejected(tmp_path):
    make_model_pair("llama")[0].save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(SystemExit, match="at least 2 tokens"):
        finetune_lora.main([str(tmp_path), "--text", str(tmp_path / "empty.txt")])
