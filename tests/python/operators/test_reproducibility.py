"""A sequence's results and gradients have the same bits at any thread count and in any batch."""

import pytest
import torch

import treadle
from operators import layouts, weights
from operators.catalog import CATALOG, NSA_CONFIG, make_example
from operators.harness import Call, make_int32, randn
from operators.layouts import DENSE, PACKED, PAGED, make_attention_call, make_random_qkv
from support import DTYPES, assert_same_bits

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("dtype", DTYPES[:2]),
]

# Calls with few independent tiles, where a schedule might split a reduction by the thread count.
LOW_PARALLELISM_CALLS = {
    "one KV head": lambda: make_attention_call([(600, 600)], (2, 1), causal=True, sinks=randn(2)),
    "long decode": lambda: make_attention_call([(1, 9000)], (4, 1), sinks=randn(4)),
    "decode over many heads": lambda: make_attention_call([(1, 1700)], (24, 12), bias=randn(24, 1, 1700)),
    "shared bias": lambda: make_attention_call([(70, 300)] * 3, bias=randn(300)),
    "sparse decode": lambda: layouts.make_sparse_call([(1, 6000)], 64, list_heads=1, count=60, heads=(8, 1)),
    "compressed decode": lambda: layouts.make_random_compressed_call(
        [(1, 20_000)], NSA_CONFIG, (8, 1), return_scores=True
    ),
    "large K": lambda: Call("bmm", batch1=randn(1, 1, 20_000), batch2=randn(1, 20_000, 40)),
    "small M": lambda: Call("bmm", batch1=randn(1, 11, 1001), batch2=randn(1, 1001, 700)),
    "one matrix": lambda: Call("bmm", batch1=randn(1, 300, 400), batch2=randn(1, 400, 290)),
    "large group": lambda: Call(
        "grouped_bias_add_grad", grad=randn(50_000, 20), sizes=make_int32([49_990, 10])
    ),
    "one row of fp8": lambda: weights.make_linear_call(1, 700, 1100, "fp8 128x128"),
    "int8 activations": lambda: weights.make_linear_call(20, 300, 640, "mxfp4", activation_format="int8"),
    "one token of experts": lambda: weights.make_moe_call(1, "mxfp4", sizes=(512, 320), slot_count=4),
    "one fused expert": lambda: weights.make_moe_call(300, "float", expert_count=1, slot_count=1),
    "one expert": lambda: Call(
        "grouped_matmul",
        x=randn(5000, 20),
        weight=randn(1, 20, 30),
        bias=randn(1, 30),
        sizes=make_int32([5000]),
    ),
}


def assert_thread_count_invariant(call):
    torch.set_num_threads(1)
    expected = call.evaluate()
    for thread_count in (2, 7):
        torch.set_num_threads(thread_count)
        call.evaluate().assert_same_bits(expected, f"{thread_count} threads")


@pytest.mark.parametrize("name", CATALOG)
def test_same_bits_at_any_thread_count(name, dtype):
    assert_thread_count_invariant(make_example(name, dtype, n=270))


@pytest.mark.parametrize("name", LOW_PARALLELISM_CALLS)
def test_same_bits_at_any_thread_count_with_low_parallelism(name, dtype):
    assert_thread_count_invariant(LOW_PARALLELISM_CALLS[name]().to(dtype))


def assert_batch_invariant(compute_results, batch):
    """Expects each sample of `batch` to give the same bits alone as in the batch.

    `compute_results(batch)` returns a list per result tensor, with one element per sample.
    """
    batched_results = compute_results(batch)
    for index, sample in enumerate(batch):
        for result_index, (unbatched, batched) in enumerate(
            zip(compute_results([sample]), batched_results, strict=True)
        ):
            assert_same_bits(
                unbatched[0].nan_to_num(),
                batched[index].nan_to_num(),
                f"sample {index}, result {result_index}",
            )


def make_varied_sequences(qs, ks, vs):
    """Returns `(q, k, v, upstream)` per sequence. A key offset and a NaN force the fp32 fallback in two."""
    ks[-1][..., 3] += 400
    vs[-2][0, 0, 0] = torch.nan
    return [(q, k, v, torch.randn_like(q)) for q, k, v in zip(qs, ks, vs, strict=True)]


def evaluate_per_sequence(call, layout, qs, ks, upstream):
    """Returns each result and each gradient of `call` as a list with one tensor per sequence."""
    evaluation = call.evaluate(upstream=[layout.store(upstream, fill_value=0)])
    results = [layout.load(x, qs) for x in evaluation.results]
    return results + [layout.load(x, qs if label == "q" else ks) for label, x in evaluation.gradients.items()]


@pytest.mark.parametrize("layout", [DENSE, PACKED, PAGED], ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (150, 9), "softcap": 9.0}], ids=str)
def test_attention_is_batch_invariant(options, layout, dtype):
    def compute_results(batch):
        qs, ks, vs, upstream = zip(*batch, strict=True)
        call = Call("attention", **layout.make_arguments(qs, ks, vs), **options)
        lse = call.replace(return_lse=True).run()[1]
        return [*evaluate_per_sequence(call, layout, qs, ks, upstream), layout.load(lse.mT, qs)]

    lengths = [(1, 1500), (150, 290), (2, 600), (4, 90), (0, 5), (40, 700), (70, 70), (70, 70)]
    assert_batch_invariant(compute_results, make_varied_sequences(*make_random_qkv(lengths, dtype=dtype)))


@pytest.mark.parametrize("layout", [DENSE, PACKED, PAGED], ids=str)
def test_sparse_attention_is_batch_invariant(layout, dtype):
    def compute_results(batch):
        qs, ks, vs, upstream, block_lists = zip(*batch, strict=True)
        options = {
            "block_indices": layout.store(block_lists, fill_value=-1),
            "block_size": 32,
            "causal": True,
        }
        return evaluate_per_sequence(
            Call("sparse_attention", **layout.make_arguments(qs, ks, vs), **options), layout, qs, ks, upstream
        )

    lengths = [(1, 1500), (100, 290), (3, 90), (40, 70), (40, 70)]
    sequences = make_varied_sequences(*make_random_qkv(lengths, dtype=dtype))
    block_lists = layouts.make_random_block_lists(lengths, 2, 30, 32)
    assert_batch_invariant(
        compute_results, [(*x, blocks) for x, blocks in zip(sequences, block_lists, strict=True)]
    )


def test_compressed_attention_is_batch_invariant(dtype):
    def compute_results(batch):
        qs, ks, vs, upstream, token_counts = zip(*batch, strict=True)
        call = layouts.make_compressed_call(
            (qs, ks, vs), token_counts, NSA_CONFIG, PACKED, return_scores=True, max_seqlen=5000
        )
        return evaluate_per_sequence(call, PACKED, qs, ks, upstream)

    lengths = [(1, 5000), (100, 700), (3, 90), (40, 70), (40, 70)]
    sequences = make_varied_sequences(*layouts.make_random_compressed_qkv(lengths, NSA_CONFIG, dtype=dtype))
    assert_batch_invariant(compute_results, [(*x, n) for x, (_, n) in zip(sequences, lengths, strict=True)])


def test_nsa_is_batch_invariant(dtype):
    weight = randn(8, 2, dtype=dtype)

    def attend_with_nsa(q, k, v, cu_seqlens):
        compressed = [treadle.nsa.compress(x, weight, NSA_CONFIG, cu_seqlens=cu_seqlens)[0] for x in (k, v)]
        return treadle.nsa.attention(
            q, compressed, (k, v), (k, v), q[..., :3], NSA_CONFIG, cu_seqlens=cu_seqlens
        )

    def compute_results(batch):
        qs, ks, vs, upstream = zip(*batch, strict=True)
        call = Call(
            "nsa",
            q=PACKED.store(qs),
            k=PACKED.store(ks),
            v=PACKED.store(vs),
            cu_seqlens=PACKED.make_cu_seqlens(qs),
        )
        evaluation = call.evaluate(attend_with_nsa, upstream=[PACKED.store(upstream)])
        return [PACKED.load(x, qs) for x in (*evaluation.results, *evaluation.gradients.values())]

    lengths = [(n, n) for n in (150, 3, 61, 40, 40)]
    assert_batch_invariant(compute_results, make_varied_sequences(*make_random_qkv(lengths, dtype=dtype)))


@pytest.mark.parametrize("row_count", [1, 70])
def test_bmm_is_batch_invariant(row_count, dtype):
    def compute_results(batch):
        batch1, batch2, upstream = map(torch.stack, zip(*batch, strict=True))
        evaluation = Call("bmm", batch1=batch1, batch2=batch2).evaluate(upstream=[upstream])
        return [*evaluation.results, *evaluation.gradients.values()]

    shapes = [(row_count, 600), (600, 90), (row_count, 90)]
    assert_batch_invariant(
        compute_results, [[randn(*shape, dtype=dtype) for shape in shapes] for _ in range(5)]
    )


def test_grouped_matmul_is_batch_invariant(dtype):
    def compute_results(batch):
        xs, weights, biases, upstream = zip(*batch, strict=True)
        operands = {"x": torch.cat(xs), "weight": torch.stack(weights), "bias": torch.stack(biases)}
        call = Call("grouped_matmul", **operands, sizes=layouts.make_lengths(xs))
        evaluation = call.evaluate(upstream=[torch.cat(upstream)])
        by_row = [PACKED.load(x, xs) for x in (evaluation.results[0], evaluation.gradients["x"])]
        return [*by_row, evaluation.gradients["weight"], evaluation.gradients["bias"]]

    shapes = [[(row_count, 70), (70, 50), (50,), (row_count, 50)] for row_count in (1, 700, 3, 0, 66)]
    assert_batch_invariant(
        compute_results, [[randn(*shape, dtype=dtype) for shape in group_shapes] for group_shapes in shapes]
    )
