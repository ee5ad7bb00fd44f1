"""The operators under autograd's modes and utilities. Each operator's own tests check gradient accuracy."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import treadle
from operators.catalog import CATALOG, DIFFERENTIABLE, NSA_CONFIG, make_example
from operators.harness import AccuracyChecker, Call, Evaluation, make_int32, randn
from operators.layouts import make_attention_call
from support import assert_same_bits

# Like their PyTorch counterparts, these operators run in the autocast dtype.
AUTOCAST_OPERATORS = {
    "attention",
    "sparse_attention",
    "nsa.compressed_attention",
    "nsa.attention",
    "bmm",
    "baddbmm",
    "grouped_matmul",
    "linear",
    "apply_moe",
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward_from_a_sum_reaches_every_input(name):
    call = make_example(name, torch.bfloat16).with_requires_grad()
    call.run()[0].sum().backward()
    for label in call.differentiable_labels:
        gradient = call.tensors[label].grad
        assert gradient.isfinite().all(), label
        assert gradient.any(), label


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_does_not_depend_on_which_inputs_require_grad(name):
    call = make_example(name)
    results = call.run()
    upstream = [randn(*results[0].shape), *map(torch.zeros_like, results[1 : 1 + call.has_lse])]
    for label, expected in call.evaluate(upstream=upstream).gradients.items():
        single_leaf_call = call.with_requires_grad([label])
        (gradient,) = torch.autograd.grad(
            single_leaf_call.run()[0], single_leaf_call.tensors[label], upstream[0]
        )
        torch.testing.assert_close(gradient, expected, msg=label)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CATALOG)
def test_no_grad_modes_give_the_same_bits_and_record_nothing(name, mode):
    call = make_example(name)
    expected = Evaluation(call.evaluate().results, {})
    with mode():
        cloned_call = call.map(lambda _, x: x.clone())
        cloned_call.evaluate(gradients=False).assert_same_bits(expected)
    grad_call = call.with_requires_grad()
    with mode():
        assert not any(x.requires_grad for x in grad_call.run())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_checkpointing_gives_the_same_bits(name):
    call = make_example(name)
    call.evaluate(partial(checkpoint, call.get_function(), use_reentrant=False)).assert_same_bits(
        call.evaluate()
    )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_repeated_backward_gives_the_same_bits(name):
    call = make_example(name).with_requires_grad()
    loss, leaves = call.run()[0].square().sum(), [call.tensors[label] for label in call.differentiable_labels]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    for actual, expected in zip(torch.autograd.grad(loss, leaves), first, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivative_is_rejected(name):
    call = make_example(name).with_requires_grad()
    leaf = call.tensors[call.differentiable_labels[0]]
    with pytest.raises(RuntimeError, match=r"second derivative|differentiate twice"):
        (gradient,) = torch.autograd.grad(call.run()[0].square().sum(), leaf, create_graph=True)
        gradient.square().sum().backward()


def test_gradient_penalty_is_not_silently_dropped():
    """The upstream gradient of a sum does not require grad, so a check of `dout` alone would miss this."""
    call = make_example("attention").with_requires_grad()
    with pytest.raises(RuntimeError, match=r"second derivative|differentiate twice"):
        loss = call.run()[0].sum()
        (gradient,) = torch.autograd.grad(loss, call["q"], create_graph=True, retain_graph=True)
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize("name", [name for name in CATALOG if "attention_paged" in name])
def test_gradient_of_a_paged_call_is_rejected(name):
    with pytest.raises((RuntimeError, ValueError), match=r"paged|block_table"):
        make_example(name).with_requires_grad(["q"]).run()[0].sum().backward()


@pytest.mark.parametrize("name", ["append_kv", "append_compressed", "baddbmm_out", "rotary_in_place"])
def test_autograd_detects_in_place_writes_to_saved_tensors(name):
    call = make_example(name)
    loss = (call[call.written_labels[0]] * torch.ones((), requires_grad=True)).sum()
    call.get_function()(**call.arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_attention_saves_nothing_quadratic():
    call = make_attention_call(
        [(1000, 1000)], (1, 1), (8, 8), causal=True, dropout_p=0.1
    ).with_requires_grad()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        call.run()
    assert max(sizes) == call["q"].numel()


def wrap_in_autocast(function, dtype):
    def run(**arguments):
        with torch.autocast("cpu", dtype):
            return function(**arguments)

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CATALOG)
def test_autocast_runs_in_the_expected_dtype(name, dtype):
    half_call = make_example(name, dtype)
    half_call.evaluate(wrap_in_autocast(half_call.get_function(), dtype)).assert_same_bits(
        half_call.evaluate()
    )

    fp32_call = half_call.to(torch.float32)
    equivalent = (
        half_call if fp32_call.name in AUTOCAST_OPERATORS and not fp32_call.written_labels else fp32_call
    )
    evaluation = fp32_call.evaluate(
        wrap_in_autocast(fp32_call.get_function(), dtype), upstream_dtype=equivalent.dtype
    )
    AccuracyChecker(equivalent).assert_accurate(evaluation, name)


def test_autocast_unifies_mixed_inputs():
    """Under autocast, QK normalization can leave q and k in fp32 while v is 16-bit."""
    call = make_example("attention", torch.bfloat16)
    mixed = call.replace(q=call["q"].float(), k=call["k"].float())
    assert_same_bits(mixed.run(wrap_in_autocast(treadle.attention, torch.bfloat16))[0], call.run()[0])


class ConversionCounter(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default:
            self.element_count += args[0].numel()
        return operator(*args, **kwargs or {})


def make_decoding_call(kind):
    """Returns a call with one query that reads a few keys of a large fp32 cache, in the way `kind` names."""
    q, k, v = (randn(1, length, 2, 16, dtype=torch.bfloat16).float() for length in (1, 4096, 4096))
    pools = {"k": k.view(256, 16, 2, 16), "v": v.view(256, 16, 2, 16), "block_table": make_int32([[7]])}
    call = Call("attention", q=q, k=k, v=v)
    compressed = Call("nsa.compressed_attention", q=q, cfg=NSA_CONFIG, seqlens=make_int32([40]))
    return {
        "paged": call.replace(**pools, seqused_k=make_int32([9])),
        "dense": call.replace(seqused_k=make_int32([9])),
        "packed": Call(
            "attention",
            q=q[0],
            k=k[0],
            v=v[0],
            cu_seqlens_q=make_int32([0, 1]),
            cu_seqlens_k=make_int32([0, 4096]),
            seqused_k=make_int32([9]),
        ),
        "window": call.replace(window=(8, 0)),
        "key_range": call.replace(key_range=make_int32([[[3, 12]]])),
        "sparse": Call(
            "sparse_attention", **call.arguments, block_indices=make_int32([[[[5]]]]), block_size=9
        ),
        "compressed": compressed.replace(k_cmp=k, v_cmp=v),
        "compressed paged": compressed.replace(
            k_cmp=pools["k"], v_cmp=pools["v"], block_table=make_int32([[7]])
        ),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["paged", "dense", "packed", "window", "key_range", "sparse", "compressed", "compressed paged"]
)
def test_autocast_does_not_convert_a_cache(kind):
    call = make_decoding_call(kind)
    with ConversionCounter() as counter:
        out = call.run(wrap_in_autocast(call.get_function(), torch.bfloat16))[0]
    assert counter.element_count <= 2 * call["q"].numel()
    assert_same_bits(out, call.run()[0].bfloat16())
