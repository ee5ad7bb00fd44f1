"""Complete models on a GPU, against eager attention on the same device."""

import pytest
import torch

import backend
from transformers_compat.model_pairs import (
    DECODERS,
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    make_model_pair,
    make_token_inputs,
    run_generate,
)

pytestmark = [backend.needs_gpu, pytest.mark.parametrize("name", DECODERS)]


def make_cuda_models_and_inputs(name, padding):
    return *(model.cuda() for model in make_model_pair(name)), {
        key: x.cuda() for key, x in make_token_inputs(padding).items()
    }


def test_training_step_matches_eager(name):
    eager, model, inputs = make_cuda_models_and_inputs(name, "right")
    assert_training_step_matches(
        compute_logits_and_gradients(model, inputs), compute_logits_and_gradients(eager, inputs)
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_matches_eager(name, cache):
    eager, model, inputs = make_cuda_models_and_inputs(name, "left")
    options = {"cache_implementation": cache, "disable_compile": True}
    logits, sequences = run_generate(model, inputs, **options)
    expected_logits, expected_sequences = run_generate(eager, inputs, **options)
    assert_matches(logits, expected_logits)
    assert torch.equal(sequences, expected_sequences)
