"""The operators under `torch.library.opcheck`, `torch.compile` and `torch.export`."""

import pytest
import torch
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import treadle
from operators.catalog import CATALOG, NSA_CONFIG, make_example
from operators.harness import Call, make_int32, randn
from operators.layouts import Layout, make_attention_call


class OperatorRecorder(TorchDispatchMode):
    """Collects the `torch.ops.treadle` calls that the public functions make."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "treadle":
            self.calls.append((operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})


def record_operator_calls(call):
    """Returns `(operator, args, kwargs)` for each operator that the forward and backward passes dispatch.

    The tensors are detached, and require grad only in the forward calls.
    """
    with OperatorRecorder() as recorder:
        results = call.with_requires_grad().run()
        forward_count = len(recorder.calls)
        if results[0].requires_grad:
            results[0].backward(torch.randn_like(results[0]))

    def detach_arguments(is_forward, arguments):
        return tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_(is_forward and x.requires_grad), arguments
        )

    return [
        (operator, *detach_arguments(index < forward_count, (args, kwargs)))
        for index, (operator, args, kwargs) in enumerate(recorder.calls)
    ]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def assert_opcheck_passes(call):
    calls = record_operator_calls(call)
    assert calls
    for operator, args, kwargs in calls:
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        # PyTorch's schema check cannot compare fp8 tensors. The int8 examples cover the same schemas.
        if all(getattr(x, "dtype", None) != torch.float8_e4m3fn for x in args):
            checks.append("test_schema")
        torch.library.opcheck(operator, args, kwargs, test_utils=checks)


@pytest.mark.parametrize("name", CATALOG)
def test_opcheck_passes(name):
    assert_opcheck_passes(make_example(name, n=20))


def test_opcheck_passes_with_bnsd_layout_and_dropout():
    assert_opcheck_passes(
        make_attention_call(
            [(9, 12)] * 2, dims=(16, 8), dtype=torch.bfloat16, layout=Layout("BNSD"), dropout_p=0.2
        )
    )


@pytest.mark.parametrize(
    "name", ["attention", "attention_paged", "sparse_attention", "bmm", "baddbmm", "grouped_matmul"]
)
def test_transposed_operands_are_not_copied(name):
    call = make_example(name).map(
        lambda _, x: x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim > 2 else x
    )
    passed_pointers = {
        x.data_ptr() for x in tree_leaves(record_operator_calls(call)) if isinstance(x, torch.Tensor)
    }
    assert [
        label
        for label, x in call.tensors.items()
        if x.is_floating_point() and x.data_ptr() not in passed_pointers
    ] == []


@pytest.mark.parametrize("name", CATALOG)
@shape_config.patch(use_duck_shape=False)  # duck shaping would guard on coincidentally equal sizes
def test_one_graph_supports_every_length(name):
    first, second = make_example(name, n=110), make_example(name, n=171)
    compiled = torch.compile(first.get_function(), fullgraph=True, dynamic=True, backend="aot_eager")
    first.evaluate(compiled).assert_same_bits(first.evaluate())
    with torch.compiler.set_stance("fail_on_recompile"):
        second.evaluate(compiled).assert_same_bits(second.evaluate())


@pytest.mark.parametrize("name", CATALOG)
def test_exported_program_gives_the_same_bits(name):
    call = make_example(name, n=24)

    class Program(torch.nn.Module):
        def forward(self, tensors):
            traced = call.map(lambda label, _: tensors[label])
            return traced.get_function()(**traced.arguments)

    exported = torch.export.export(Program(), (call.tensors,)).module()
    actual = call.evaluate(lambda **_: exported(call.tensors), gradients=False)
    actual.assert_same_bits(call.evaluate(gradients=False))


def test_index_values_are_validated_in_a_compiled_graph():
    call = make_example("attention_paged")
    compiled = torch.compile(treadle.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"attention: .*block_table"):
        call.replace(block_table=call["block_table"] + 999).run(compiled)


def run_training_layer(qkv, sinks, cos, sin, experts, sizes):
    """Calls every differentiable operator on views, so that Inductor checks the fake kernels' strides."""
    q, k, v = qkv.transpose(1, 2).split([4, 2, 2], dim=2)
    q, k = treadle.rotary(q, cos, sin), treadle.rotary(k, cos, sin)
    windowed = treadle.attention(q, k, v, causal=True, window=(9, 0), sinks=sinks, return_lse=True)
    merged, _ = treadle.merge_attention(
        *zip(windowed, treadle.attention(q, v, k, return_lse=True), strict=True)
    )
    compressed = (treadle.nsa.compress(k, None, NSA_CONFIG), treadle.nsa.compress(v, None, NSA_CONFIG))
    mixed = treadle.nsa.attention(q, compressed, (k, v), (k, v), merged[..., :3], NSA_CONFIG).flatten(2)
    hidden = treadle.baddbmm(mixed, treadle.bmm(mixed, mixed.mT), mixed, alpha=0.01)
    routed = treadle.grouped_matmul(hidden.flatten(0, 1), experts.mT, sizes=sizes)
    return treadle.grouped_bias_add(routed, experts[..., 0], sizes=sizes)


def run_decoding_step(q, k, v, k_cache, v_cache, block_table, start):
    treadle.append_kv(k_cache, v_cache, k, v, start=start, block_table=block_table)
    return treadle.attention(q, k_cache, v_cache, block_table=block_table, seqused_k=start + 1)


def test_inductor_training_matches_eager():
    compiled = torch.compile(run_training_layer, fullgraph=True, dynamic=True)
    for token_count in (50, 77):
        cos, sin = treadle.rotary_tables(token_count, 12)
        operands = {"qkv": randn(2, 8, token_count, 16), "sinks": randn(4), "experts": randn(3, 20, 64) / 8}
        call = Call(
            "training_layer",
            **operands,
            cos=cos,
            sin=sin,
            sizes=make_int32([token_count - 5, 0, token_count + 5]),
        )
        actual, expected = call.evaluate(compiled), call.evaluate(run_training_layer)
        torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-4)


def test_inductor_quantized_layers_match_eager():
    def run_layers(weight, **arguments):
        hidden = treadle.apply_moe(**arguments)
        return treadle.linear(hidden.unflatten(0, (2, -1)).transpose(0, 1), weight)

    weight = treadle.quantize_tensor(randn(40, 96) / 8, "fp8", block_shape=(16, 32))
    call = make_example("apply_moe_quantized").replace(weight=weight)
    actual, expected = call.evaluate(torch.compile(run_layers, fullgraph=True)), call.evaluate(run_layers)
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-4)


def test_inductor_decoding_matches_eager():
    compiled = torch.compile(run_decoding_step, fullgraph=True, dynamic=True)
    caches, table = randn(2, 10, 7, 2, 16), torch.randperm(10).view(2, 5)
    compiled_caches = [cache.clone() for cache in caches]
    for t in range(5, 9):
        qkv, start = (randn(2, 1, 4, 16), randn(2, 1, 2, 16), randn(2, 1, 2, 16)), make_int32([t, 3 * t])
        assert torch.equal(
            compiled(*qkv, *compiled_caches, table, start), run_decoding_step(*qkv, *caches, table, start)
        )
    assert torch.equal(torch.stack(compiled_caches), caches)
