"""Logits and gradients against eager attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from transformers_compat.model_pairs import (
    DECODERS,
    MODELS,
    WINDOW,
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    compute_relative_error,
    make_model_pair,
    make_token_inputs,
    record_calls,
)
from treadle.transformers._pattern import DYNAMO_READS_CLOSURES

# BLOOM accepts neither `position_ids` nor a 4-D mask.
PACKABLE = [name for name in MODELS if name != "bloom"]
DOCUMENT_LENGTHS = (7, 1, 5)
POSITIONS = torch.cat([torch.arange(length) for length in DOCUMENT_LENGTHS])[None]


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", MODELS)
def test_padded_batch_matches_eager(name, padding, monkeypatch):
    eager, model = make_model_pair(name)
    inputs = make_token_inputs(padding)
    token_mask = inputs["attention_mask"].bool()
    calls = record_calls(monkeypatch, "attention")
    assert_training_step_matches(
        compute_logits_and_gradients(model, inputs, token_mask),
        compute_logits_and_gradients(eager, inputs, token_mask),
    )
    assert len(calls) == model.config.num_hidden_layers
    assert all(("key_mask" in call) == (padding != "none") for call in calls)


def test_unpadded_calls_pass_no_mask_tensors(monkeypatch):
    _, model = make_model_pair("gpt_oss")
    calls = record_calls(monkeypatch, "attention")
    model.generate(**make_token_inputs(), max_new_tokens=2)
    assert [call.get("window") for call in calls] == [(WINDOW - 1, 0), None] * 2
    assert all(call["causal"] and not {"bias", "key_mask", "key_range"} & call.keys() for call in calls)


def compute_logits_per_document(model, input_ids):
    return torch.cat([model(document).logits for document in input_ids.split(DOCUMENT_LENGTHS, dim=1)], dim=1)


@pytest.mark.parametrize("name", PACKABLE)
def test_documents_packed_by_position_ids_match_eager(name):
    eager, model = make_model_pair(name)
    inputs = {"input_ids": make_token_inputs()["input_ids"], "position_ids": POSITIONS, "use_cache": False}
    assert_training_step_matches(
        compute_logits_and_gradients(model, inputs), compute_logits_and_gradients(eager, inputs)
    )


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", PACKABLE)
def test_documents_packed_by_cu_seqlens_match_eager(name, batch_size, use_cache):
    eager, model = make_model_pair(name)
    input_ids = make_token_inputs()["input_ids"][:batch_size]
    offsets = torch.tensor((0, *DOCUMENT_LENGTHS * batch_size)).cumsum(0).int()
    packed = model(
        input_ids, position_ids=POSITIONS, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=use_cache
    )
    assert_matches(packed.logits, compute_logits_per_document(eager, input_ids))


def test_cu_seqlens_that_exclude_padding_are_rejected():
    _, model = make_model_pair("llama")
    offsets = torch.tensor([0, 13, 24, 30])
    with pytest.raises(ValueError, match=r"cu_seq_lens_q .* end at 39, but ends at 30"):
        model(**make_token_inputs("right"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("kind", ["additive", "boolean"])
@pytest.mark.parametrize("name", PACKABLE)
def test_explicit_4d_mask_replaces_the_causal_mask(name, kind):
    eager, model = make_model_pair(name)
    input_ids = make_token_inputs()["input_ids"]
    # Neither causal nor windowed.
    visible = (torch.rand(3, 1, 13, 13) < 0.5) | torch.eye(13, dtype=torch.bool)
    additive = torch.where(visible, torch.randn(visible.shape) * (kind == "additive"), torch.finfo().min)
    inputs = {"input_ids": input_ids, "attention_mask": additive}
    expected = compute_logits_and_gradients(eager, inputs)
    if kind == "boolean":
        inputs["attention_mask"] = visible
    assert_training_step_matches(compute_logits_and_gradients(model, inputs), expected)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_bidirectional_decoder_matches_eager(name):
    eager, model = make_model_pair(name, is_causal=False)
    assert_matches(model(**make_token_inputs()).logits, eager(**make_token_inputs()).logits)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_16_bits_are_as_accurate_as_eager(name, precision):
    # With every expert selected, rounding cannot change the routing.
    eager, model = make_model_pair(name, num_experts_per_tok=5)
    inputs = make_token_inputs("right")
    token_mask = inputs["attention_mask"].bool()

    def compute_flat_results(model, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits, gradients = compute_logits_and_gradients(model, inputs, token_mask)
        return logits, torch.cat([gradient.flatten() for gradient in gradients.values()])

    exact = compute_flat_results(eager, autocast=False)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    treadle_results, eager_results = (
        compute_flat_results(variant.to(dtype), precision == "autocast") for variant in (model, eager)
    )
    for actual, baseline, expected in zip(treadle_results, eager_results, exact, strict=True):
        assert compute_relative_error(actual, expected) <= 2 * compute_relative_error(baseline, expected)


def test_gpt_oss_sink_and_expert_bias_gradients_in_bf16():
    eager, model = make_model_pair("gpt_oss", num_experts_per_tok=5)
    inputs = make_token_inputs(length=400)
    eager.bfloat16().float()
    for variant in (eager, model.bfloat16()):
        # The gradient terms have one sign, so a bf16 accumulator would saturate.
        variant(**inputs).logits.float().mean().backward()
    parameter_names = [name for name, _ in model.named_parameters() if name.endswith(("sinks", "proj_bias"))]
    assert len(parameter_names) == 6
    for name in parameter_names:
        assert (
            compute_relative_error(model.get_parameter(name).grad, eager.get_parameter(name).grad) < 0.05
        ), name


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt_oss", "bloom"])
def test_gradient_checkpointing_matches_eager(name, reentrant, monkeypatch):
    eager, model = make_model_pair(name)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = {**make_token_inputs("right"), "use_cache": False}
    token_mask = inputs["attention_mask"].bool()
    calls = record_calls(monkeypatch, "attention")
    assert_training_step_matches(
        compute_logits_and_gradients(model, inputs, token_mask),
        compute_logits_and_gradients(eager, inputs, token_mask),
    )
    assert [call["causal"] for call in calls] == [True] * 4


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_dropout_acts_only_in_training(name):
    eager, model = make_model_pair(name, attention_dropout=0.5)
    expected = eager(**make_token_inputs()).logits
    assert_matches(model(**make_token_inputs()).logits, expected)
    assert compute_relative_error(model.train()(**make_token_inputs()).logits, expected) > 0.05


class MaxStorageRecorder(TorchDispatchMode):
    """Records the largest storage, in elements, among the results of all operators."""

    max_element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.max_element_count = max(
                    self.max_element_count, tensor.untyped_storage().nbytes() // tensor.itemsize
                )
        return result


@pytest.mark.parametrize("name", DECODERS)
def test_no_tensor_is_quadratic_in_length(name):
    length = 1000
    eager, model = make_model_pair(name)
    inputs = {key: value[2:] for key, value in make_token_inputs("left", length).items()}
    with MaxStorageRecorder() as treadle_recorder:
        compute_logits_and_gradients(model, inputs)
        model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
        model(inputs["input_ids"], position_ids=torch.arange(length)[None] % 300, use_cache=False)
    with MaxStorageRecorder() as eager_recorder, torch.no_grad():
        eager(**inputs)
    assert treadle_recorder.max_element_count < length**2 / 2 < eager_recorder.max_element_count


@pytest.mark.parametrize("name", ["gpt_oss", "bert"])
def test_fullgraph_compilation_matches_eager(name):
    eager, model = make_model_pair(name)
    inputs = {**make_token_inputs("right"), "use_cache": False}
    token_mask = inputs["attention_mask"].bool()
    model.compile(backend="aot_eager", fullgraph=True)
    assert_training_step_matches(
        compute_logits_and_gradients(model, inputs, token_mask),
        compute_logits_and_gradients(eager, inputs, token_mask),
    )


@pytest.mark.parametrize(("name", "strict"), [*((name, False) for name in MODELS), ("gpt_oss", True)])
def test_exported_program_matches_eager(name, strict):
    """The model is exported without padding at one length, and run with padding at another."""
    eager, model = make_model_pair(name)
    length = torch.export.Dim("length", min=8, max=64)
    program = torch.export.export(
        model,
        (),
        {**make_token_inputs(), "use_cache": False},
        dynamic_shapes={"input_ids": {1: length}, "attention_mask": {1: length}, "use_cache": None},
        strict=strict,
    )
    calls = program.graph.find_nodes(op="call_function", target=torch.ops.treadle.attention.default)
    assert len(calls) == model.config.num_hidden_layers
    if name != "bloom" and (DYNAMO_READS_CLOSURES or not strict):
        assert all(call.args[4] is None for call in calls), "the mask is a dense bias"
    inputs = {**make_token_inputs("left", length=17), "use_cache": False}
    token_mask = inputs["attention_mask"].bool()
    assert_matches(program.module()(**inputs).logits[token_mask], eager(**inputs).logits[token_mask])


def test_exported_program_separates_packed_documents():
    eager, model = make_model_pair("llama")
    input_ids = make_token_inputs()["input_ids"]
    offsets = torch.tensor((0, *DOCUMENT_LENGTHS * 3)).cumsum(0).int()
    inputs = {"input_ids": input_ids, "position_ids": POSITIONS, "use_cache": False}
    inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
    assert_matches(
        torch.export.export(model, (), inputs).module()(**inputs).logits,
        compute_logits_per_document(eager, input_ids),
    )


def test_bloom_with_sliced_projections_matches_eager():
    eager, model = make_model_pair("bloom", pretraining_tp=2, slow_but_exact=True)
    assert_matches(model(**make_token_inputs()).logits, eager(**make_token_inputs()).logits)
