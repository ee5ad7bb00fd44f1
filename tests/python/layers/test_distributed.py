"""Context-parallel attention against single-process attention."""

import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import support
import treadle
from layers import process_groups
from treadle import distributed, reference

BATCH_SIZE, HEADS, LENGTH = 2, 4, 120


@pytest.fixture(scope="module", params=[2, 3])
def world(request, tmp_path_factory):
    world = process_groups.GlooWorld(request.param, tmp_path_factory.mktemp("gloo") / "store")
    yield world
    world.close()


@pytest.fixture
def make_thread_world(monkeypatch):
    def make_world(size):
        world = process_groups.ThreadWorld(size)
        monkeypatch.setattr("treadle._ring.dist", world)
        return world

    return make_world


def make_tensors(dtype=torch.float32, query_count=LENGTH, key_count=LENGTH):
    """Returns `[q, k, v, d_out, d_lse]`, with tokens on axis 1."""
    shapes = [(query_count, HEADS, 32), (key_count, 2, 32), (key_count, 2, 24), (query_count, HEADS, 24)]
    return [
        *(torch.randn(BATCH_SIZE, *shape).to(dtype) for shape in shapes),
        torch.randn(BATCH_SIZE, query_count, HEADS),
    ]


def gather_results(results):
    """Concatenates the ranks' zigzag shards in token order, and sums `dsinks` over the ranks."""
    gathered = {}
    for name in results[0]:
        parts = [result[name] for result in results]
        if name == "dsinks":
            gathered[name] = sum(parts)
        else:
            first_chunks, second_chunks = zip(*(part.tensor_split(2, dim=1) for part in parts), strict=True)
            gathered[name] = torch.cat([*first_chunks, *second_chunks[::-1]], dim=1)
    return gathered


def evaluate_in_fp64(tensors, options):
    return process_groups.run_forward_backward(reference.attention, *(x.double() for x in tensors), **options)


def assert_accurate(results, tensors, options):
    actual, exact = gather_results(results), evaluate_in_fp64(tensors, options)
    unfused = process_groups.run_forward_backward(reference.attention, *tensors, **options)
    assert actual["out"].dtype == tensors[0].dtype
    support.assert_output_accurate(actual.pop("out"), exact["out"])
    support.assert_lse_accurate(actual.pop("lse"), exact["lse"])
    for name, gradient in actual.items():
        support.assert_gradient_accurate(gradient, exact[name], unfused[name], name, dtype=tensors[0].dtype)


def make_document_ranges(*lengths):
    ends = torch.tensor(lengths).cumsum(0)
    bounds = torch.stack((ends - torch.tensor(lengths), ends), dim=-1)
    return bounds.repeat_interleave(torch.tensor(lengths), dim=0).expand(BATCH_SIZE, -1, -1)


SINKS = torch.tensor([-1.0, 0.5, 3.0, 5.0])
SLOPES = reference.alibi_slopes(HEADS)
LEFT_PADDING = torch.arange(LENGTH) >= torch.tensor([[0], [70]])
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.3},
    "sinks": {"sinks": SINKS},
    "short window": {"causal": True, "window": (7, None), "sinks": SINKS},
    "window reaching one key of a chunk": {"window": (1, 1)},
    "window over several chunks": {"window": (61, 31)},
    "window open to the left": {"window": (None, 21)},
    "alibi": {"alibi_slopes": SLOPES},
    "alibi for each sequence": {"causal": True, "alibi_slopes": torch.stack((SLOPES, SLOPES.flip(0)))},
    "softcap": {"causal": True, "softcap": 1.5, "sinks": SINKS},
    "fully masked rows": {"causal": True, "key_mask": LEFT_PADDING},
    "fully masked rows with sinks": {"causal": True, "key_mask": LEFT_PADDING, "sinks": SINKS},
    "documents": {"causal": True, "key_range": make_document_ranges(9, 75, 1, 35)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_one_process(world, name):
    tensors, options = make_tensors(), OPTIONS[name]
    results = world.run(process_groups.run_sharded, *tensors, **options)
    assert_accurate(results, tensors, options)
    expected = process_groups.run_forward_backward(treadle.attention, *tensors, **options)
    torch.testing.assert_close(gather_results(results), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", support.HALF_DTYPES)
@pytest.mark.parametrize("name", ["plain", "causal", "softcap"])
def test_accuracy_in_16_bit_dtypes(world, dtype, name):
    tensors, options = make_tensors(dtype), OPTIONS[name]
    assert_accurate(world.run(process_groups.run_sharded, *tensors, **options), tensors, options)


@pytest.mark.parametrize(("query_count", "key_count"), [(36, 120), (120, 36), (0, 24), (24, 0)])
def test_unequal_lengths_align_bottom_right(world, query_count, key_count):
    tensors = make_tensors(query_count=query_count, key_count=key_count)
    options = {"causal": True, "window": (25, None), "alibi_slopes": SLOPES, "sinks": SINKS}
    assert_accurate(world.run(process_groups.run_sharded, *tensors, **options), tensors, options)


@pytest.mark.parametrize("dtype", support.HALF_DTYPES)
def test_chunks_that_cancel_are_rounded_once(world, dtype):
    tensors = make_tensors(dtype)
    tensors[0] *= 0.1
    tensors[2][:, : LENGTH // 2] += 3
    tensors[2][:, LENGTH // 2 :] -= 3
    assert_accurate(world.run(process_groups.run_sharded, *tensors), tensors, {})


def test_masked_nan_is_ignored(world):
    tensors, options = make_tensors(), {"key_mask": LEFT_PADDING}
    clean = world.run(process_groups.run_sharded, *tensors, **options)
    for keys_or_values in tensors[1:3]:
        keys_or_values[~LEFT_PADDING] = torch.nan
    torch.testing.assert_close(
        world.run(process_groups.run_sharded, *tensors, **options), clean, atol=0, rtol=0
    )


def test_visible_nan_propagates(world):
    tensors = make_tensors()
    tensors[1][:, 5] = torch.nan
    assert (
        gather_results(world.run(process_groups.run_sharded, *tensors, causal=True))["out"][:, 5:]
        .isnan()
        .all()
    )


def test_huge_scores_stay_normalized(world):
    """At scores of about -1e9, an fp32 lse cannot represent the `log(key_count)` term."""
    q, k, v, d_out, d_lse = make_tensors()
    q, k = torch.ones_like(q), torch.full_like(k, -(2.0**25))
    result = gather_results(
        world.run(process_groups.run_sharded, q, k, v, torch.ones_like(d_out), d_lse, scale=1.0)
    )
    torch.testing.assert_close(result["out"][:, 0, ::2], v.mean(1))
    torch.testing.assert_close(result["dv"], torch.full_like(v, 2))


def test_autocast_accepts_mixed_dtypes(world):
    q, k, v, *gradients = make_tensors(torch.bfloat16)
    mixed = world.run(process_groups.run_under_autocast, q.float(), k.float(), v, *gradients, causal=True)
    assert mixed[0]["dq"].dtype == torch.float32
    assert_accurate(mixed, [q, k, v, *gradients], {"causal": True})


def test_accuracy_under_torch_compile(world):
    tensors, options = make_tensors(), OPTIONS["short window"]
    assert_accurate(world.run(process_groups.run_compiled, *tensors, **options), tensors, options)


def test_subgroup_uses_group_ranks(world):
    """The subgroup omits rank 0, so that group ranks differ from global ranks. It may have one member."""
    tensors, options = make_tensors(), OPTIONS["softcap"]
    nonmember, *members = world.submit(
        process_groups.run_in_subgroup, range(1, world.size), *tensors, **options
    )
    assert_accurate([member.result() for member in members], tensors, options)
    assert "group must include this process" in str(nonmember.exception())


def test_shard_is_zigzag_and_unshard_inverts_it(world):
    x = torch.arange(4.0 * world.size).unsqueeze(0)
    for rank, (shard, gathered, gradient) in enumerate(world.run(process_groups.shard_and_unshard, x, -x)):
        second_chunk_index = 2 * world.size - 1 - rank
        assert shard.tolist() == [
            [2 * rank, 2 * rank + 1, 2 * second_chunk_index, 2 * second_chunk_index + 1]
        ]
        assert torch.equal(gathered, x)
        assert torch.equal(gradient, -shard)


X = torch.zeros(1, 4, 2, 8)
LENGTHS = torch.tensor([4])
INVALID_CALLS = {
    "bias is not supported": (distributed.attention, (X, X, X), {"bias": torch.zeros(4, 4)}),
    "dropout_p is not supported": (distributed.attention, (X, X, X), {"dropout_p": 0.1}),
    "seqused_k is not supported": (distributed.attention, (X, X, X), {"seqused_k": LENGTHS}),
    "cu_seqlens_q is not supported": (distributed.attention, (X, X, X), {"cu_seqlens_q": LENGTHS}),
    "block_table is not supported": (distributed.attention, (X, X, X), {"block_table": LENGTHS}),
    "unexpected argument casual": (distributed.attention, (X, X, X), {"casual": True}),
    "q must have 4 axes": (distributed.attention, (X[0], X, X), {}),
    "k must be (batch, seq, ...) with seq a multiple of 2": (distributed.attention, (X, X[:, 1:], X), {}),
    "v must have the shard's shape": (distributed.attention, (X, X[:, 2:], X), {}),
    "key_mask must have the shard's shape": (
        distributed.attention,
        (X, X, X),
        {"key_mask": torch.ones(1, 8).bool()},
    ),
    "key_range must be int32": (distributed.attention, (X, X, X), {"key_range": X[..., 0].bool()}),
    "q must be fp32, bf16 or fp16": (distributed.attention, (X.double(), X, X), {}),
    "v must be torch.float32 like q": (distributed.attention, (X, X, X.half()), {}),
    "window": (distributed.attention, (X, X, X), {"window": (-1, 0)}),
    "sinks": (distributed.attention, (X, X, X), {"sinks": torch.zeros(3)}),
    "x must be (batch, seq, ...) with seq a multiple of": (distributed.shard, (X[:, 2:],), {}),
    "same shapes and dtypes on all ranks": (process_groups.attend_with_unequal_shards, (), {}),
    "scale must be a number": (
        distributed.attention,
        (X, X, X),
        {"scale": torch.ones((), requires_grad=True)},
    ),
    "second derivative": (process_groups.compute_second_derivative, (X,), {}),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_fails_on_every_rank_and_leaves_the_group_usable(world, message):
    function, args, options = INVALID_CALLS[message]
    for rank in world.submit(function, *args, **options):
        assert message in str(rank.exception())
    for out in world.run(distributed.attention, X, X, X + 1, bias=None, dropout_p=0.0):
        torch.testing.assert_close(out, X + 1)


@pytest.mark.parametrize(
    ("name", "rank_0_value", "other_rank_value"),
    [
        ("causal", True, False),
        ("window", (3, 0), (4, 0)),
        ("scale", 0.5, None),
        ("softcap", 1.0, 2.0),
        ("sinks", torch.zeros(2), None),
        ("sinks", torch.tensor([1.0, 2.0]), torch.tensor([2.0, 1.0])),
        ("alibi_slopes", torch.ones(2), torch.zeros(2)),
        ("dropout_p", 0.1, 0.0),
        ("window", 3, (3, 0)),
        ("q", None, X),
    ],
)
def test_mismatched_options_fail_on_every_rank_and_leave_the_group_usable(
    world, name, rank_0_value, other_rank_value
):
    errors = [
        rank.exception()
        for rank in world.submit(
            process_groups.attend_with_rank_options, {name: rank_0_value}, {name: other_rank_value}
        )
    ]
    assert isinstance(errors[0], ValueError | TypeError) and name in str(errors[0])
    assert all(isinstance(error, ValueError) and "ranks [0] differ" in str(error) for error in errors[1:])
    equivalent = {"causal": 1, "window": [3, 0], "scale": 1}, {"causal": True, "window": (3, 0), "scale": 1.0}
    for out in world.run(process_groups.attend_with_rank_options, *equivalent):
        torch.testing.assert_close(out, X + 1)


def test_output_has_the_stride_order_of_q(make_thread_world):
    q = torch.randn(2, 4, 6, 8).transpose(1, 2)
    assert all(out.stride() == q.stride() for out in make_thread_world(2).run(distributed.attention, q, q, q))


def test_error_does_not_grow_with_the_rank_count(make_thread_world):
    tensors, options = make_tensors(torch.bfloat16, 240, 240), {"sinks": SINKS}
    exact = evaluate_in_fp64(tensors, options)
    small_world, large_world = (
        make_thread_world(size).run(process_groups.run_sharded, *tensors, **options) for size in (2, 12)
    )
    assert_accurate(large_world, tensors, options)
    for name in ("out", "dq", "dk", "dv"):
        small_world_error, large_world_error = (
            support.compute_rms(gather_results(results)[name] - exact[name])
            for results in (small_world, large_world)
        )
        assert large_world_error < 1.1 * small_world_error, name


class OperatorProfiler(TorchDispatchMode):
    """Counts this thread's operator calls by namespace, and tracks the peak bytes of their live results."""

    def __init__(self):
        super().__init__()
        self.call_counts, self.live_storages, self.peak_bytes = Counter(), weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.call_counts[operator.namespace] += 1
        self.live_storages.update(
            x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)
        )
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.live_storages))
        return result


def profile_forward_backward(shards, *, group, **options):
    with OperatorProfiler() as profiler:
        process_groups.run_forward_backward(distributed.attention, *shards, group=group, **options)
    return profiler


def test_peak_memory_does_not_grow_with_the_rank_count(make_thread_world):
    shards = make_tensors(query_count=16, key_count=16)
    small_world, large_world = (
        make_thread_world(size).run(profile_forward_backward, shards)[0].peak_bytes for size in (4, 10)
    )
    assert 0 < large_world < 1.05 * small_world


@pytest.mark.parametrize(
    ("options", "pair_counts"),
    [
        ({}, [16] * 4),
        ({"causal": True}, [9] * 4),
        ({"window": (8, 0)}, [3, 4, 4, 4]),
        ({"window": (0, 0)}, [2] * 4),
    ],
)
def test_masked_chunk_pairs_are_skipped_and_causal_work_is_balanced(make_thread_world, options, pair_counts):
    profilers = make_thread_world(4).run(
        profile_forward_backward, make_tensors(query_count=16, key_count=16), **options
    )
    assert [profiler.call_counts["treadle"] for profiler in profilers] == [2 * count for count in pair_counts]
