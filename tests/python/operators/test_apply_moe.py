"""`apply_moe`: weight formats, activations, routing and gradients."""

import math

import pytest
import torch
from torch.nn.functional import gelu, silu

import treadle
from operators.harness import make_int32, randn
from operators.weights import MAIN_FORMATS, WEIGHT_FORMATS, convert_weight, make_moe_call, make_weight_values
from support import DTYPES, assert_output_accurate, assert_same_bits, compute_rms
from treadle import reference

each_algorithm = pytest.mark.parametrize("token_count", [2, 9, 150])

# The options, and the activation that they select as a function of the entries of `h`.
ACTIVATIONS = [
    ({}, lambda a, b, c, d: silu(a) * c),
    ({"limit": 10.0}, lambda a, b, c, d: silu(a.clamp(max=10)) * c.clamp(-10, 10)),
    ({"alpha": 0.5, "interleaved": True}, lambda a, b, c, d: a * (a / 2).sigmoid() * b),
    ({"activation": "geglu"}, lambda a, b, c, d: gelu(a, approximate="tanh") * c),
    (
        {"activation": "geglu", "limit": 1, "interleaved": True},
        lambda a, b, c, d: gelu(a.clamp(max=1), approximate="tanh") * b.clamp(-1, 1),
    ),
    (
        {"activation": "swiglu_oai"},
        lambda a, b, c, d: silu(1.702 * a.clamp(max=7)) / 1.702 * (b.clamp(-7, 7) + 1),
    ),
    (
        {"activation": "swiglu_oai", "limit": math.inf, "alpha": 1.0, "interleaved": False},
        lambda a, b, c, d: silu(a) * (c + 1),
    ),
]


def select_tokens(call, token_count):
    return call.replace(
        **{name: call[name][:token_count] for name in ("x", "expert_indices", "expert_weights")}
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_accuracy_across_token_counts(check_accuracy, weight_format, dtype):
    call = make_moe_call(300, weight_format, dtype, expert_count=3)
    for token_count in [1, 2, 3, 5, 8, 9, 17, 65, 300]:
        check_accuracy(select_tokens(call, token_count), gradients=token_count in (9, 65))


@pytest.mark.parametrize("weight_format", ["float", "column-major float", "fp8 128x128", "int8 16x48"])
@pytest.mark.parametrize("sizes", [(1, 3), (131, 1), (67, 259), (1100, 33), (0, 8), (8, 0)], ids=str)
def test_accuracy_at_odd_widths_without_biases(check_accuracy, sizes, weight_format):
    for token_count, activation in [(3, "swiglu_oai"), (70, "swiglu")]:
        call = make_moe_call(token_count, weight_format, sizes=sizes, expert_count=3, activation=activation)
        check_accuracy(call.replace(gate_up_bias=None, down_bias=None))


@pytest.mark.parametrize(
    ("options", "formula"), ACTIVATIONS, ids=[str(options) for options, _ in ACTIVATIONS]
)
def test_activation_matches_its_formula(library, options, formula):
    """The projections pass `x` to the activation, and its first result to every output."""
    x = 8 * randn(200, 4)
    x[0], x[1] = -300, 20
    down_weight = torch.tensor([1.0, 0]).expand(1, 4, 2)
    routing = torch.zeros(200, 1, dtype=torch.int32), torch.ones(200, 1)
    out = library.apply_moe(x, *routing, torch.eye(4)[None], down_weight, **options)
    assert_output_accurate(out, formula(*x.double().T)[:, None].expand(-1, 4))


@each_algorithm
@pytest.mark.parametrize("weight_format", ["float", "mxfp4"])
@pytest.mark.parametrize("options", [options for options, _ in ACTIVATIONS], ids=str)
def test_accuracy_of_each_activation_with_clamped_values(check_accuracy, options, weight_format, token_count):
    call = make_moe_call(token_count, weight_format, sizes=(64, 96), **options)
    check_accuracy(call.replace(x=5 * call["x"]))


def test_alpha_is_rejected_for_geglu():
    with pytest.raises(ValueError, match=r"apply_moe: alpha is 2, but the geglu activation has no sigmoid"):
        make_moe_call(2, "float", activation="geglu", alpha=2.0).run()


@each_algorithm
@pytest.mark.parametrize("dtype", DTYPES)
def test_formats_and_dtypes_may_be_mixed(check_accuracy, dtype, token_count):
    call = make_moe_call(token_count, "float", dtype)
    call = call.replace(expert_weights=torch.rand(token_count, 2), down_bias=randn(5, 160))
    check_accuracy(call.replace(gate_up_weight=convert_weight(call["gate_up_weight"], "mxfp4")))
    check_accuracy(call.replace(down_weight=convert_weight(call["down_weight"], "fp8 per row")))


@each_algorithm
@pytest.mark.parametrize("weight_format", ["float", "mxfp4"])
def test_skipped_slots_and_duplicate_experts(check_accuracy, weight_format, token_count):
    call = make_moe_call(token_count, weight_format, slot_count=4)
    indices = torch.randint(-1, 5, (token_count, 4))
    indices[0], indices[1] = -1, 3
    weights = call["expert_weights"].masked_fill(indices == -1, math.nan)
    check_accuracy(call.replace(expert_indices=indices, expert_weights=weights))


@pytest.mark.parametrize(("expert_count", "slot_count"), [(5, 2), (5, 0), (0, 2)])
def test_results_are_zero_if_no_slot_is_used(isa, expert_count, slot_count):
    call = make_moe_call(3, "float", expert_count=expert_count, slot_count=0).replace(
        expert_indices=torch.full((3, slot_count), -1), expert_weights=torch.ones(3, slot_count)
    )
    evaluation = call.evaluate()
    assert not any(x.any() for x in (*evaluation.results, *evaluation.gradients.values()))


def test_accuracy_with_hundreds_of_experts(check_accuracy):
    check_accuracy(make_moe_call(40, "float", sizes=(32, 16), expert_count=300, slot_count=8))


@each_algorithm
def test_unused_expert_is_never_read_and_gets_zero_gradients(library, token_count):
    call = make_moe_call(token_count, "float", expert_count=3)
    call = call.replace(expert_indices=make_int32([2, 0]).expand(token_count, 2))
    labels = ["gate_up_weight", "down_weight", "gate_up_bias", "down_bias"]
    for label in labels:
        call[label][1] = math.nan
    evaluation = call.evaluate(library.apply_moe)
    assert all(x.isfinite().all() for x in (*evaluation.results, *evaluation.gradients.values()))
    assert not any(evaluation.gradients[label][1].any() for label in labels)


@each_algorithm
@pytest.mark.parametrize("activation_format", [None, "int8"])
@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
def test_nan_in_one_token_reaches_no_other(isa, weight_format, activation_format, token_count):
    call = make_moe_call(
        token_count,
        weight_format,
        torch.bfloat16,
        activation="swiglu_oai",
        activation_format=activation_format,
    )
    call["x"][1, 7] = math.nan
    evaluation = call.evaluate()
    for x in (evaluation.results[0], evaluation.gradients["x"], evaluation.gradients["expert_weights"]):
        assert x[1].isnan().all()
        assert x[torch.arange(token_count) != 1].isfinite().all()


@each_algorithm
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
def test_outlier_channels_with_zero_weights_keep_the_accuracy(
    check_accuracy, weight_format, dtype, token_count
):
    """Channel 3 of `x` and channel 5 of the activation's result are outliers."""
    call = make_moe_call(token_count, weight_format, dtype)
    gate_up, down = make_weight_values(5, 192, 160), make_weight_values(5, 160, 96)
    gate_up[..., 3], down[..., 5] = 0, 0
    call["x"][:, 3] *= 3000
    call["gate_up_bias"][:, [5, 96 + 5]] = 50
    weights = {"gate_up_weight": gate_up, "down_weight": down}
    converted = {name: convert_weight(values, weight_format, dtype) for name, values in weights.items()}
    check_accuracy(call.replace(**converted), gradients=False)


@each_algorithm
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_int8_activations_round_the_inputs_of_both_projections(isa, weight_format, dtype, token_count):
    """An intermediate value near a tie may round either way, so the bound is a share of the int8 error."""
    call = make_moe_call(token_count, weight_format, dtype, activation_format="int8")
    fp64_call = call.to(torch.float64)
    (rounded,) = fp64_call.run(reference.apply_moe)
    (exact,) = fp64_call.replace(activation_format=None).run(reference.apply_moe)
    max_error = 0.2 * compute_rms(rounded - exact) + 2 * compute_rms(rounded.to(dtype) - rounded)
    assert compute_rms(call.run()[0] - rounded) <= max_error


def test_gradients_pass_straight_through_int8_activations(library):
    call = make_moe_call(9, "float")
    actual = call.replace(activation_format="int8").evaluate(library.apply_moe).gradients
    for label, expected in call.evaluate(library.apply_moe).gradients.items():
        assert_same_bits(actual[label], expected, label)


def test_quantized_weights_are_frozen():
    call = make_moe_call(3, "fp8 per row")
    call = call.with_requires_grad(["x", "gate_up_weight", "down_weight", "down_weight.scales"])
    treadle.apply_moe(**call.arguments).sum().backward()
    assert [label for label, x in call.tensors.items() if x.grad is not None] == ["x"]


def test_out_of_range_index_is_reported_with_its_position():
    call = make_moe_call(3, "float")
    call["expert_indices"][2, 1] = 5
    with pytest.raises(ValueError, match=r"apply_moe: expert_indices\[2, 1\] is 5, but .* the 5 experts"):
        call.run()
