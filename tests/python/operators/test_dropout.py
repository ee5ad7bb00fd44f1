"""Attention dropout.

The keep mask is never stored. With identity values, the output is the probability matrix after dropout, from
which the tests recover it.
"""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backend
import treadle
from operators.harness import AccuracyChecker, randn
from operators.layouts import DENSE, PACKED, make_attention_call
from support import DTYPES, assert_same_bits
from treadle import reference


def make_identity_values(v):
    """Returns values whose token `j` is the unit vector `j`. Packed sequences share one index."""
    return torch.eye(v.shape[-3], dtype=v.dtype)[:, None].expand(*v.shape[:-1], -1)


def wrap_with_seed(function, seed=5):
    def run(**arguments):
        torch.manual_seed(seed)
        return function(**arguments)

    return run


def compute_keep_mask(call, seed=5):
    """Returns the boolean keep mask of `call` under `seed`, with shape `(..., queries, heads, keys)`."""
    uniform = call.replace(q=torch.zeros_like(call["q"]), v=make_identity_values(call["v"]))
    return uniform.run(wrap_with_seed(treadle.attention, seed))[0] != 0


def assert_rate(events, probability):
    standard_error = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean() - probability) < 5 * standard_error


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5, 0.9])
@pytest.mark.usefixtures("isa")
def test_drop_rate_matches_dropout_p(p):
    assert_rate(~compute_keep_mask(make_attention_call([(150, 300)] * 2, dropout_p=p)), p)


@pytest.mark.parametrize("axis", range(4), ids=["sequences", "queries", "heads", "keys"])
def test_keep_mask_is_not_periodic(axis):
    keep_mask = compute_keep_mask(make_attention_call([(140, 300)] * 3, dropout_p=0.5))
    size = keep_mask.shape[axis]
    for shift in (s for s in (1, 2, 4, 8, 16, 32, 64, 128, 256) if s < size):
        assert_rate(
            keep_mask.narrow(axis, shift, size - shift) == keep_mask.narrow(axis, 0, size - shift), 0.5
        )


def test_seed_comes_from_the_pytorch_generator():
    call = make_attention_call([(50, 200)], dropout_p=0.5)
    assert torch.equal(compute_keep_mask(call, seed=1), compute_keep_mask(call, seed=1))
    assert_rate(compute_keep_mask(call, seed=1) == compute_keep_mask(call, seed=2), 0.5)
    assert not torch.equal(call.run()[0], call.run()[0])


def test_zero_dropout_does_not_advance_the_generator():
    call = make_attention_call([(5, 20)], dropout_p=0.0)
    state = torch.get_rng_state()
    call.run()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "layout"),
    [
        ([(70, 300)] * 2, DENSE),
        ([(1, 600)] * 2, DENSE),
        ([(3, 100)] * 2, DENSE),
        ([(40, 140), (2, 30)], PACKED),
    ],
    ids=["prefill", "split decode", "small M", "packed"],
)
def test_forward_and_backward_drop_the_same_probabilities(lengths, layout, dtype):
    call = make_attention_call(
        lengths, dtype=dtype, layout=layout, causal=True, sinks=randn(4), dropout_p=0.3
    )
    if not layout.is_packed:
        call = call.replace(bias=randn(*lengths[0], dtype=dtype))
    keep_mask = compute_keep_mask(call)

    def compute_reference(q, k, v, dropout_p, **options):
        probabilities, lse = reference.attention(q, k, make_identity_values(v), **options)
        dropped = probabilities * keep_mask / (1 - dropout_p)
        return torch.einsum("...ihj,...jhd->...ihd", dropped, v.repeat_interleave(2, dim=-2)), lse

    checker = AccuracyChecker(call, reference_function=compute_reference)
    for isa in backend.iterate_isas():
        checker.assert_accurate(call.evaluate(wrap_with_seed(treadle.attention)), isa)


@pytest.mark.cpu_only
@pytest.mark.usefixtures("isa")
def test_same_bits_at_any_thread_count():
    call = make_attention_call([(200, 300)], dropout_p=0.3)
    torch.set_num_threads(1)
    expected = call.evaluate(wrap_with_seed(treadle.attention))
    torch.set_num_threads(3)
    call.evaluate(wrap_with_seed(treadle.attention)).assert_same_bits(expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reproduces_the_keep_mask(use_reentrant):
    def run_layer(x):
        return treadle.attention(x, x, x, causal=True, dropout_p=0.4).square()

    def compute_gradient(function):
        torch.manual_seed(5)
        x = randn(2, 90, 2, 16).requires_grad_()
        out = function(x)
        torch.rand(3)  # advances the generator between forward and backward
        out.sum().backward()
        return x.grad

    assert_same_bits(
        compute_gradient(lambda x: checkpoint(run_layer, x, use_reentrant=use_reentrant)),
        compute_gradient(run_layer),
    )


def test_compiled_graph_draws_a_new_mask_each_call_and_reuses_it_in_backward():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend_twice(q, v):
        return treadle.attention(q, q, v, dropout_p=0.5), treadle.attention(q, q, v, dropout_p=0.5)

    q = torch.zeros(1, 60, 1, 8)
    v = make_identity_values(q).clone().requires_grad_()
    first, second = attend_twice(q, v)
    assert_rate((first == 0) == (second == 0), 0.5)
    assert_rate((first == 0) == (attend_twice(q, v)[0] == 0), 0.5)
    first.sum().backward()
    torch.testing.assert_close(v.grad[0, :, 0, 0], first.detach().sum(1).flatten())


@pytest.mark.parametrize(
    ("compile_backend", "budget", "is_checkpointed"),
    [("inductor", 0, False), ("inductor", 1, True), ("aot_eager_decomp_partition", 0, False),
     ("aot_eager_decomp_partition", 0, True), ("aot_eager_decomp_partition", 0.1, False)],
)  # fmt: skip
def test_recomputation_in_a_compiled_graph_reuses_the_mask(compile_backend, budget, is_checkpointed):
    def attend_twice(q, v):
        return torch.stack([treadle.attention(q, q, v, dropout_p=0.5) for _ in range(2)])

    def run_layer(q, v):
        return checkpoint(attend_twice, q, v, use_reentrant=False) if is_checkpointed else attend_twice(q, v)

    torch.compiler.reset()
    q = torch.zeros(1, 60, 1, 8)
    v = make_identity_values(q).clone().requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        probabilities = torch.compile(run_layer, fullgraph=True, backend=compile_backend)(q, v)
        probabilities.sum().backward()
    assert_rate((probabilities[0] == 0) == (probabilities[1] == 0), 0.5)
    torch.testing.assert_close(v.grad[0, :, 0, 0], probabilities.detach().sum((0, 2)).flatten())


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_draws_a_new_mask_each_call(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, v):
            return treadle.attention(q, q, v, dropout_p=0.5)

    q = torch.zeros(1, 60, 1, 8)
    v = make_identity_values(q).clone()
    exported = torch.export.export(Layer(), (q, v), strict=strict).module()
    assert_rate((exported(q, v) == 0) == (exported(q, v) == 0), 0.5)
