"""Attention on inputs that stress the int16 and bf16 compute types: outliers, offsets and extreme scales."""

import math

import pytest
import torch

import backend
import treadle
from operators.harness import AccuracyChecker, Call, make_int32, randn
from support import DTYPES, HALF_DTYPES, assert_output_accurate, compute_rms

KEY_COUNT, DIM = 320, 64
OUTLIER_CHANNELS = [3, 40]
OUTLIER_TOKENS = [0, 131, 300]
INLIER_CHANNELS = [channel for channel in range(DIM) if channel not in OUTLIER_CHANNELS]
QUERY_COUNTS = {"prefill": KEY_COUNT, "decode": 3, "sparse": KEY_COUNT, "compressed": 100}


def make_random_qkv(variant):
    """Returns unbatched fp32 `(q, k, v)`, which the functions in `DISTORTIONS` modify in place."""
    return randn(QUERY_COUNTS[variant], 4, DIM), randn(KEY_COUNT, 2, DIM), randn(KEY_COUNT, 2, DIM)


def make_call(variant, q, k, v, dtype, **options):
    q, k, v = (x[None].to(dtype) for x in (q, k, v))
    if variant == "compressed":
        # Select every block, since top-k over probabilities that underflow is ambiguous.
        cfg = treadle.nsa.Config(compress_block=2, compress_stride=1, select_block=32)
        return Call(
            "nsa.compressed_attention",
            q=q,
            k_cmp=k,
            v_cmp=v,
            cfg=cfg,
            seqlens=make_int32([KEY_COUNT + 1]),
            **options,
        )
    if variant == "sparse":
        lists = make_int32([0, 2, 3, 4, 7, 9]).expand(1, KEY_COUNT, 2, -1)
        return Call(
            "sparse_attention", q=q, k=k, v=v, block_indices=lists, block_size=32, causal=True, **options
        )
    return Call("attention", q=q, k=k, v=v, causal=True, **options)


def offset_key_channels(q, k, v):
    k[..., OUTLIER_CHANNELS] += 400


def offset_all_key_channels(q, k, v):
    k += 20 * randn(2, DIM)


def ramp_key_channels(q, k, v):
    k[..., OUTLIER_CHANNELS] += torch.linspace(-100, 100, KEY_COUNT)[:, None, None]


def offset_value_channels(q, k, v):
    v[..., OUTLIER_CHANNELS] += 1000


def scale_query_channels(q, k, v):
    q[..., OUTLIER_CHANNELS] *= 50


def scale_key_channels(q, k, v):
    k[..., OUTLIER_CHANNELS] *= 50


def scale_query_channels_inversely_to_keys(q, k, v):
    q[..., OUTLIER_CHANNELS] *= 1000
    k[..., OUTLIER_CHANNELS] /= 1000


def scale_key_channels_inversely_to_queries(q, k, v):
    scale_query_channels_inversely_to_keys(k, q, v)


def scale_value_channels(q, k, v):
    v[..., OUTLIER_CHANNELS] *= 1000


def scale_query_token(q, k, v):
    q[1] *= 100


def scale_key_tokens(q, k, v):
    k[OUTLIER_TOKENS] *= 30


def scale_value_tokens(q, k, v):
    v[OUTLIER_TOKENS[1:]] *= 1000


def scale_low_probability_values(q, k, v):
    q[..., 0], k[..., 0] = 8, 0
    k[OUTLIER_TOKENS, :, 0] = -12
    v[OUTLIER_TOKENS] *= 1000


def make_first_token_a_sink(q, k, v):
    """Gives token 0 a large score and a tiny value, as trained models without explicit sinks do."""
    q[..., 0], k[..., 0] = 8, 0
    k[0, :, 0] = 12
    v[0] /= 1000


def sharpen_softmax(q, k, v):
    q *= 8


def saturate_softmax(q, k, v):
    q *= 40


def flatten_softmax(q, k, v):
    q /= 1000


def ramp_scores(q, k, v):
    """Makes the running maximum increase at every KV tile."""
    q[..., 0], k[..., 0] = 8, torch.linspace(0, 60, KEY_COUNT)[:, None]


def zero_rows(q, k, v):
    q[1], k[OUTLIER_TOKENS], v[OUTLIER_TOKENS] = 0, 0, 0


def alternate_value_signs(q, k, v):
    """Makes the weighted sum of values cancel, which amplifies the probabilities' rounding error."""
    q /= 10
    v += 30 * (torch.arange(KEY_COUNT) % 2 - 0.5)[:, None, None]
    v[:2] = 0


DISTORTIONS = [
    offset_key_channels, offset_all_key_channels, ramp_key_channels, offset_value_channels,
    scale_query_channels, scale_key_channels, scale_query_channels_inversely_to_keys,
    scale_key_channels_inversely_to_queries, scale_value_channels, scale_query_token, scale_key_tokens,
    scale_value_tokens, scale_low_probability_values, make_first_token_a_sink, sharpen_softmax,
    saturate_softmax, flatten_softmax, ramp_scores, zero_rows, alternate_value_signs,
]  # fmt: skip


def assert_inliers_accurate(out, checker, description):
    """Checks `out` without the outliers, which would otherwise dominate the error norm.

    The first check omits the outlier query and channels. The second also omits the rows to which an outlier
    value is visible.
    """
    row_slices = {"channels": slice(2, None)} | (
        {"rows": slice(32, OUTLIER_TOKENS[1])} if out.shape[1] > OUTLIER_TOKENS[1] else {}
    )
    for name, rows in row_slices.items():
        index = (slice(None), rows, slice(None), INLIER_CHANNELS)
        assert_output_accurate(
            out[index],
            checker.exact.results[0][index],
            f"{description}: inlier {name}",
            unfused=lambda index=index: checker.unfused.results[0][index],
        )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("variant", QUERY_COUNTS)
@pytest.mark.parametrize("distort", DISTORTIONS)
def test_accuracy_with_outliers_and_offsets(distort, variant, dtype):
    qkv = make_random_qkv(variant)
    distort(*qkv)
    call = make_call(variant, *qkv, dtype)
    checker = AccuracyChecker(call, gradients=variant == "prefill")
    for isa in backend.iterate_isas():
        evaluation = call.evaluate(gradients=checker.gradients)
        checker.assert_accurate(evaluation, isa)
        assert_inliers_accurate(evaluation.results[0], checker, isa)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_key_offset_contributes_to_sinks_softcap_and_lse(check_accuracy, softcap, dtype):
    q, k, v = make_random_qkv("prefill")
    k[..., OUTLIER_CHANNELS] += 60
    check_accuracy(make_call("prefill", q, k, v, dtype, sinks=5 + randn(4), softcap=softcap, return_lse=True))


# (dtype, q_factor, k_factor, v_factor). `scale` cancels `q_factor * k_factor` where fp32 can represent it.
MAGNITUDES = [
    (torch.bfloat16, 1, 1, 1e-30),
    (torch.bfloat16, 1, 1, 1e30),
    (torch.bfloat16, 1e25, 1e-25, 1),
    (torch.bfloat16, 1e-25, 1e25, 1),
    (torch.bfloat16, 1e15, 1e15, 1),
    (torch.bfloat16, 1e-15, 1e-15, 1),
    (torch.bfloat16, 1e-30, 1e-30, 1),
    (torch.float16, 1, 1, 1e-5),
    (torch.float16, 1, 1, 1e4),
    (torch.float16, 1e4, 1e4, 1),
    (torch.float16, 1e-5, 1e4, 1),
    (torch.float32, 1e25, 1e-25, 1e30),
    (torch.float32, 1e-15, 1e-15, 1e-30),
]


@pytest.mark.parametrize("variant", QUERY_COUNTS)
@pytest.mark.parametrize(("dtype", "q_factor", "k_factor", "v_factor"), MAGNITUDES)
def test_accuracy_at_extreme_magnitudes(check_accuracy, dtype, q_factor, k_factor, v_factor, variant):
    q, k, v = make_random_qkv(variant)
    scale = min(DIM**-0.5 / (q_factor * k_factor), 1e30)
    check_accuracy(
        make_call(variant, q * q_factor, k * k_factor, v * v_factor, dtype, scale=scale), gradients=False
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("key_count", [3000, 20_000])
def test_accuracy_of_long_near_uniform_rows(check_accuracy, key_count, dtype):
    q, k, v = randn(1, 12, 2, 32) / 4, randn(1, key_count, 1, 32), randn(1, key_count, 1, 32)
    check_accuracy(Call("attention", q=q, k=k, v=v).to(dtype), gradients=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", QUERY_COUNTS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("tensor", "qkv")
def test_visible_nan_or_inf_propagates_within_its_gqa_group_only(tensor, poison, variant, dtype):
    clean = dict(zip("qkv", make_random_qkv(variant), strict=True))
    clean["q"][..., 5], clean["k"][..., 5] = clean["q"][..., 5].abs() + 0.1, clean["k"][..., 5].abs() + 0.1
    exact = AccuracyChecker(make_call(variant, **clean, dtype=dtype), gradients=False).exact.results[0][0]
    poisoned = clean[tensor].clone()
    poisoned[2, 0, 5] = poison  # in q or k, makes each affected score NaN or +inf
    call = make_call(variant, **clean | {tensor: poisoned}, dtype=dtype)

    for isa in backend.iterate_isas():
        out = call.run()[0][0]
        affected = {"q": out[2, 0], "k": out[2:, :2], "v": out[2:, :2, 5]}[tensor]
        assert (affected.isnan() if math.isnan(poison) else ~affected.isfinite()).all(), isa
        is_unaffected = torch.ones(out.shape[:2], dtype=torch.bool)
        is_unaffected[(2, 0) if tensor == "q" else (slice(None), slice(2))] = False
        assert_output_accurate(out[is_unaffected], exact[is_unaffected], isa)


@pytest.mark.parametrize("key_count", [256, 2048])
def test_accuracy_of_near_uniform_rows_over_zero_mean_values(check_accuracy, key_count):
    v = randn(1, key_count, 1, DIM)
    q, k, v = (x.bfloat16() for x in (randn(1, 24, 4, DIM) / 300, randn(1, key_count, 1, DIM), v - v.mean(1)))
    check_accuracy(Call("attention", q=q, k=k, v=v), gradients=False)


def test_row_with_one_visible_key_returns_its_value(library):
    q, k, v = (x[None].bfloat16() for x in make_random_qkv("prefill"))
    assert torch.equal(library.attention(q, k, v, window=(0, 0)), v.repeat_interleave(2, dim=2))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "isa_name", sorted({"avx2", "avx512_vnni", "avx512_bf16"} & set(treadle.cpu_paths()))
)
@pytest.mark.parametrize("variant", ["prefill", "compressed"])
def test_gaussian_inputs_need_no_fp32_fallback(isa_name, variant):
    treadle.set_cpu_path(isa_name)
    pair_gemm_count, fp32_gemm_count = treadle._core.get_gemm_counts()
    make_call(variant, *make_random_qkv(variant), torch.bfloat16).run()
    assert treadle._core.get_gemm_counts()[0] > pair_gemm_count
    assert treadle._core.get_gemm_counts()[1] == fp32_gemm_count


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("variant", QUERY_COUNTS)
def test_gradients_with_offsets_in_both_keys_and_values(check_accuracy, variant, dtype):
    """The offset in v increases the output's rounding error, which the offset in k amplifies in dQ."""
    q, k, v = make_random_qkv(variant)
    check_accuracy(make_call(variant, q, k + 4 * randn(2, DIM), v + 8 * randn(2, DIM), dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_gradients_of_a_row_that_one_key_dominates(dtype):
    """dQ depends on the other keys' contribution to the output, which barely exceeds its rounding error."""
    q, k, v = torch.zeros(1, 1, DIM), randn(4, 1, DIM), randn(4, 1, DIM)
    q[..., 0], k[..., 0], k[0, :, 0] = 8, 0, 8
    call = make_call("decode", q, k, v, dtype)
    exact = AccuracyChecker(call).exact.gradients["q"]
    for isa in backend.iterate_isas():
        assert compute_rms(call.evaluate().gradients["q"] - exact) <= 1e-2 * compute_rms(exact), isa


def set_equal_tiny_query_channels(q, k, v):
    q[...], q[..., :2] = 2.2e-4, 8
    k[...] = 3 * randn(KEY_COUNT, 2, 1).sign() * (1 + k / 10)
    k[..., :2] = randn(KEY_COUNT, 2, 2) / 20


def set_equal_tiny_key_channels(q, k, v):
    k[...], k[..., :2] = 2.2e-4 * randn(KEY_COUNT, 2, 1).sign(), 8
    q[...] = 3 * (1 + q / 10)
    q[..., :2] = randn(KEY_COUNT, 4, 2) / 20


@pytest.mark.parametrize("distort", [set_equal_tiny_query_channels, set_equal_tiny_key_channels])
def test_accuracy_with_correlated_rounding_errors(check_accuracy, distort):
    qkv = make_random_qkv("prefill")
    distort(*qkv)
    check_accuracy(make_call("prefill", *qkv, torch.bfloat16), gradients=False)


def test_accuracy_with_equal_tiny_probabilities(check_accuracy):
    """Every probability but the first key's is just under half the int16 quantization scale."""
    q, k, v = torch.zeros(256, 1, 128), torch.zeros(128, 1, 128), torch.full((128, 1, 128), 1.9)
    q[..., 0], k[0, :, 0] = 1, 11.1875
    v[0], v[0, :, 0] = randn(1, 128) / 4, 1.5
    check_accuracy(
        make_call("prefill", q, k, v, torch.bfloat16, scale=1).replace(causal=False), gradients=False
    )


def test_accuracy_with_equal_tiny_value_channels(check_accuracy):
    q, k, v = randn(256, 1, 128) / 10, randn(4096, 1, 128), randn(4096, 1, 128)
    v[..., :36] = 2e-4
    check_accuracy(make_call("prefill", q, k, v, torch.bfloat16), gradients=False)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("score_gap", [0.0015, 0.1, 0.3])
def test_accuracy_with_repeated_keys_whose_values_nearly_cancel(check_accuracy, score_gap, dtype):
    """Half of the probabilities are equal, so their rounding errors do not average out."""
    q, k, v = torch.zeros(256, 1, DIM), torch.zeros(1024, 1, DIM), randn(1024, 1, DIM) / 10
    q[..., 0], k[::2, :, 0], direction = 1, score_gap, randn(DIM)
    v[::2] += direction * (math.exp(-score_gap) + 0.1)
    v[1::2] -= direction * 0.9
    check_accuracy(make_call("prefill", q, k, v, dtype, scale=1).replace(causal=False), gradients=False)
