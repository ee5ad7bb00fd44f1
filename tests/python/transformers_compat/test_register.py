"""`register()` on a transformers release that lacks the target of an optional patch."""

import subprocess
import sys
from pathlib import Path

CHILD_SCRIPT = """
import transformers.generation.continuous_batching.initialization as initialization
import transformers.masking_utils as masking_utils
import transformers.models.bloom.modeling_bloom as bloom

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.delattr(initialization, "ensure_block_table_is_available")
    patch.delattr(masking_utils, "sliding_window_overlay")
    patch.delattr(bloom, "dropout_add")
    from transformers_compat.model_pairs import (
        assert_generate_batch_matches, assert_matches, make_model_pair, make_token_inputs, record_calls
    )

eager, model = make_model_pair("gpt_oss")
calls = record_calls(patch, "attention")
assert_matches(model(**make_token_inputs()).logits, eager(**make_token_inputs()).logits)
assert ["bias" in call for call in calls] == [True, False]

assert_generate_batch_matches(*reversed(make_model_pair("llama")))
assert "cu_seqlens_k" in calls[-1]

with pytest.raises(ValueError, match="computes attention itself"):
    make_model_pair("bloom")
"""


def test_missing_patch_target_disables_only_its_feature():
    command = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{CHILD_SCRIPT}"
    child = subprocess.run([sys.executable, "-c", command], capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr
    assert "without block tables in generate_batch" in child.stderr
    assert "without BLOOM" in child.stderr
