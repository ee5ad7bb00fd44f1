"""Writes to int8 and fp8 KV caches."""

import math

import pytest
import torch

import support
import treadle
from operators.catalog import make_example
from operators.harness import make_int32, randn
from operators.quantized_caches import FORMATS, quantize_cache, quantize_caches
from treadle import reference

pytestmark = pytest.mark.parametrize("format", FORMATS)


def make_empty_cache(format, *shape):
    return quantize_cache(torch.full(shape, math.nan), format)


@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize("name", ["append_kv", "append_kv_paged"])
def test_append_kv_has_the_bits_of_quantize_tensor(check_accuracy, format, dtype, name):
    call = quantize_caches(make_example(name, dtype), format)
    call["k"][..., 0, :] = 0
    check_accuracy(call)


def test_nonfinite_token_gets_a_nan_scale(isa, format):
    k_cache, v_cache = (quantize_cache(torch.ones(1, 3, 2, 5), format) for _ in "kv")
    k, v = randn(2, 1, 1, 2, 5)
    k[0, 0, 0, 4], v[0, 0, 1, 0] = math.inf, math.nan
    treadle.append_kv(k_cache, v_cache, k, v, start=make_int32([1]))
    assert k_cache.scales.isnan().nonzero().tolist() == [[0, 1, 0, 0]]
    assert v_cache.scales.isnan().nonzero().tolist() == [[0, 1, 1, 0]]


@pytest.mark.parametrize(
    "names", [["cache"], ["cache_cmp"], ["cache", "cache_cmp"]], ids=["tokens", "entries", "both"]
)
def test_append_compressed_reads_and_writes_quantized_caches(isa, format, names):
    call = make_example("append_compressed")
    call = call.replace(**{name: quantize_cache(call[name], format) for name in names})
    # The fp32 sums, which a quantized cache_cmp must round exactly as quantize_tensor does.
    float_call = call.replace(cache_cmp=torch.zeros(call["cache_cmp"].shape))
    (sums,) = float_call.run()
    support.assert_output_accurate(sums, float_call.to(torch.float64).run(reference.nsa.append_compressed)[0])
    if "cache_cmp" in names:
        is_written = sums.any(-1, keepdim=True)
        expected, original = reference.quantize_tensor(sums, format), call["cache_cmp"]
        data, scales = call.run()
        assert torch.equal(
            data.float(), torch.where(is_written, expected.data.float(), original.data.float())
        )
        assert torch.equal(scales, torch.where(is_written, expected.scales, original.scales))


def test_rejected_append_writes_nothing(format):
    k_cache, v_cache = (make_empty_cache(format, 1, 3, 2, 8) for _ in "kv")
    new = randn(1, 2, 2, 8)
    with pytest.raises(ValueError, match="exceed the cache capacity of 3 tokens"):
        treadle.append_kv(k_cache, v_cache, new, new, start=make_int32([2]))
    with pytest.raises(TypeError, match="only k_cache has scales"):
        treadle.append_kv(k_cache, torch.zeros(1, 3, 2, 8), new, new, start=make_int32([0]))
    aliased = treadle.QuantizedTensor(v_cache.data, k_cache.scales, format)
    with pytest.raises(ValueError, match="v_scales is an output, so it must not overlap k_scales"):
        treadle.append_kv(k_cache, aliased, new, new, start=make_int32([0]))
    assert k_cache.scales.isnan().all()
    assert v_cache.scales.isnan().all()


def test_compiled_decoding_step_matches_eager(format):
    def decode(q, k, v, k_cache, v_cache, start):
        treadle.append_kv(k_cache, v_cache, k, v, start=start)
        return treadle.attention(q, k_cache, v_cache, seqused_k=start + 1)

    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    eager_caches, compiled_caches = ([make_empty_cache(format, 1, 4, 2, 8) for _ in "kv"] for _ in range(2))
    for position in range(3):
        qkv, start = randn(3, 1, 1, 2, 8).unbind(), make_int32([position])
        support.assert_same_bits(compiled(*qkv, *compiled_caches, start), decode(*qkv, *eager_caches, start))
