"""Unmodified PyTorch calls, with Treadle activated as the flash attention implementation."""

import contextlib
import functools
import inspect
import math

import pytest
import torch
from torch.nn import attention as backends
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import treadle
from compat.assertions import assert_matches_reference
from compat.references import attend_dense, attend_packed, make_cu_seqlens, make_int32, paginate
from support import DTYPES, HALF_DTYPES, compute_rms

aten = torch.ops.aten
Q_LENGTHS, K_LENGTHS = [5, 0, 70, 9], [5, 3, 140, 4]
VARLEN_ARGUMENTS = make_cu_seqlens(Q_LENGTHS), make_cu_seqlens(K_LENGTHS), max(Q_LENGTHS), max(K_LENGTHS)
VARLEN_PARAMETERS = inspect.signature(varlen_attn).parameters
# Releases of `varlen_attn` without `enable_gqa` always allow GQA.
GQA_OPTIONS = {"enable_gqa": True} if "enable_gqa" in VARLEN_PARAMETERS else {}


@contextlib.contextmanager
def activate_treadle():
    backends.activate_flash_attention_impl("treadle")
    try:
        yield
    finally:
        backends.restore_flash_attention_impl()


@pytest.fixture
def treadle_activated():
    with activate_treadle():
        yield


def make_dense_inputs(query_count=33, key_count=33, dtype=torch.float32):
    return [
        torch.randn(2, 4, query_count, 16, dtype=dtype),
        *torch.randn(2, 2, 2, key_count, 16, dtype=dtype),
    ]


def make_packed_inputs(dtype=torch.float32):
    return [
        torch.randn(sum(Q_LENGTHS), 4, 16, dtype=dtype),
        *torch.randn(2, sum(K_LENGTHS), 2, 16, dtype=dtype),
    ]


def compute_results(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, is_causal=True, enable_gqa=True)
    return out, *torch.autograd.grad(out.sum(), leaves)


def compare_bits(first, second):
    return [torch.equal(*pair) for pair in zip(first, second, strict=True)]


@pytest.mark.filterwarnings("error")
def test_activation_is_opt_in_and_reversible():
    assert "treadle" in backends.list_flash_attention_impls()
    assert backends.current_flash_attention_impl() is None
    inputs = make_dense_inputs()
    pytorch_results = compute_results(sdpa, inputs)
    treadle_results = compute_results(treadle.scaled_dot_product_attention, inputs)
    for _ in range(2):
        with activate_treadle():
            backends.activate_flash_attention_impl("treadle")  # Activation is idempotent.
            actual = compute_results(sdpa, inputs)
        assert torch.equal(actual[0], treadle_results[0])
        assert not any(compare_bits(actual, pytorch_results))
        assert all(compare_bits(compute_results(sdpa, inputs), pytorch_results))
    with pytest.raises(NotImplementedError):
        varlen_attn(*make_packed_inputs(), *VARLEN_ARGUMENTS, **GQA_OPTIONS)


@pytest.mark.usefixtures("treadle_activated")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", ["none", "causal", "bool"])
@pytest.mark.parametrize(("query_count", "key_count"), [(70, 70), (1, 128), (5, 40), (40, 5)])
def test_sdpa_matches_the_math_backend(query_count, key_count, mask, dtype):
    options = {"is_causal": mask == "causal", "enable_gqa": True, "scale": 0.3}
    if mask == "bool":
        options["attn_mask"] = torch.rand(2, 1, query_count, key_count) < 0.7
        options["attn_mask"][0, 0, 0] = False

    def run_math_backend(*inputs):
        with backends.sdpa_kernel(backends.SDPBackend.MATH):
            return sdpa(*inputs, **options)

    assert_matches_reference(
        functools.partial(sdpa, **options), run_math_backend, make_dense_inputs(query_count, key_count, dtype)
    )


@pytest.mark.usefixtures("treadle_activated")
def test_huge_finite_mask_keeps_its_gradient():
    query, value = torch.zeros(1, 1, 1, 8), torch.randn(1, 1, 4, 8, requires_grad=True)
    out = sdpa(query, torch.randn(1, 1, 4, 8), value, torch.full((1, 4), -1e9))
    out.sum().backward()
    torch.testing.assert_close(out, value.mean(2, keepdim=True))
    torch.testing.assert_close(value.grad, torch.full_like(value, 0.25))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_gradients_match_treadle_attention_with_only_out_and_lse_saved(dtype):
    inputs = [(4 + x).to(dtype).requires_grad_() for x in torch.randn(3, 2, 3, 70, 16)]
    direct_out = treadle.attention(*(x.transpose(1, 2) for x in inputs), causal=True).transpose(1, 2)
    upstream = torch.randn_like(direct_out)
    with activate_treadle():
        gradients = torch.autograd.grad(sdpa(*inputs, is_causal=True), inputs, upstream)
    for actual, expected in zip(gradients, torch.autograd.grad(direct_out, inputs, upstream), strict=True):
        assert compute_rms(actual - expected) <= 1e-3 * compute_rms(expected)


@pytest.mark.parametrize("is_active_in_forward", [False, True])
def test_activation_may_change_between_forward_and_backward(is_active_in_forward):
    inputs, mask = [x.requires_grad_() for x in make_dense_inputs()], torch.rand(33, 33) < 0.7
    mask[3] = False
    expected = torch.autograd.grad(sdpa(*inputs, mask, enable_gqa=True).sum(), inputs)
    with activate_treadle() if is_active_in_forward else contextlib.nullcontext():
        loss = sdpa(*inputs, mask, enable_gqa=True).sum()
    with contextlib.nullcontext() if is_active_in_forward else activate_treadle():
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dim", "dtype"), [(8, torch.float64), (1030, torch.float32)], ids=str)
def test_unsupported_inputs_use_the_pytorch_kernel(dim, dtype):
    inputs = list(torch.randn(3, 1, 2, 4, dim, dtype=dtype))
    expected = compute_results(sdpa, inputs)
    with activate_treadle():
        assert all(compare_bits(compute_results(sdpa, inputs), expected))


@pytest.mark.usefixtures("treadle_activated")
@pytest.mark.parametrize(
    "query",
    [
        torch.empty(2, 3, 5, 8),
        torch.empty(2, 5, 3, 8).transpose(1, 2),
        torch.empty(5, 2, 3, 8).permute(1, 2, 0, 3),
        torch.empty(2, 5, 3, 3, 8)[:, :, 0].transpose(1, 2),
        torch.empty(1, 3, 5, 8).expand(2, 3, 5, 8),
        torch.empty(2, 3, 1, 8),
    ],
    ids=["BNSD", "BSND", "SBND", "slice of qkv", "broadcast", "one query"],
)
def test_strides_match_the_meta_kernel(query):
    def compute_strides(device):
        x = torch.empty_strided(query.shape, query.stride(), device=device).fill_(1)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(out, x, x, x, out, lse, 0.0, False)
        return [
            [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]
            for y in (out, lse, *grads)
        ]

    assert compute_strides("cpu") == compute_strides("meta")


def test_transformer_layer_gradients_match_pytorch():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    x, padding = torch.randn(11, 2, 32), torch.arange(11) >= make_int32(11, 6)[:, None]

    def compute_gradients():
        out = layer(x, src_key_padding_mask=padding)
        return torch.autograd.grad((out * x).sum(), list(layer.parameters()))

    expected = compute_gradients()
    with activate_treadle():
        actual = compute_gradients()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert not all(compare_bits(actual, expected))


@pytest.mark.usefixtures("treadle_activated")
class TestVarlen:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (7, 0), (3, 2)], ids=str)
    def test_outputs_and_gradients_match_the_reference(self, window, dtype):
        assert_matches_reference(
            lambda *qkv: varlen_attn(*qkv, *VARLEN_ARGUMENTS, window_size=window, scale=0.2, **GQA_OPTIONS),
            lambda *qkv: attend_packed(*qkv, Q_LENGTHS, K_LENGTHS, window=window, scale=0.2)[0],
            make_packed_inputs(dtype),
        )

    @pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch has no varlen_attn_out")
    def test_lse_and_out_variant_match_the_reference(self):
        inputs = make_packed_inputs()
        options = {"window_size": (-1, 0), "return_aux": AuxRequest(lse=True), **GQA_OPTIONS}
        expected = attend_packed(*inputs, Q_LENGTHS, K_LENGTHS, causal=True)
        assert (expected[1] == math.inf).any()
        torch.testing.assert_close(varlen_attn(*inputs, *VARLEN_ARGUMENTS, **options), expected)
        out = torch.full_like(inputs[0], math.nan)
        _, lse = varlen.varlen_attn_out(out, *inputs, *VARLEN_ARGUMENTS, **options)
        torch.testing.assert_close((out, lse), expected)
        with pytest.raises(RuntimeError, match="out must be"):
            varlen.varlen_attn_out(out.half(), *inputs, *VARLEN_ARGUMENTS, **options)

    @pytest.mark.skipif(
        "block_table" not in VARLEN_PARAMETERS, reason="this PyTorch's varlen_attn has no block_table"
    )
    @pytest.mark.parametrize("storage", ["packed", "paged", "paged with offsets"])
    def test_partly_used_cache_matches_the_reference(self, storage):
        q, k, v = make_packed_inputs()
        used_lengths = [5, 1, 100, 2]
        ks, vs = ([x[:n] for x, n in zip(y.split(K_LENGTHS), used_lengths, strict=True)] for y in (k, v))
        expected, _ = attend_packed(q, torch.cat(ks), torch.cat(vs), Q_LENGTHS, used_lengths, causal=True)
        cu_q, cu_k, *max_lengths = VARLEN_ARGUMENTS
        options = {"window_size": (-1, 0), "seqused_k": make_int32(*used_lengths), **GQA_OPTIONS}
        if storage != "packed":
            k, v, options["block_table"] = paginate(16, ks, vs)
        out = varlen_attn(q, k, v, cu_q, None if storage == "paged" else cu_k, *max_lengths, **options)
        torch.testing.assert_close(out, expected)


@pytest.mark.usefixtures("treadle_activated")
class TestFlashAttentionOperator:
    @staticmethod
    def forward(q, k, v, dropout_p=0.0, debug_mask=False, **options):
        return aten._flash_attention_forward(
            q, k, v, None, None, 9, 9, dropout_p, True, debug_mask, **options
        )

    def test_dense_inputs_match_the_reference(self):
        inputs = [torch.randn(2, 6, 4, 8), *torch.randn(2, 2, 9, 2, 8)]
        assert_matches_reference(
            lambda *x: self.forward(*x)[0], lambda *x: attend_dense(*x, causal=True)[0], inputs
        )
        slopes = torch.rand(4)
        expected = attend_dense(*inputs, causal=True, slopes=slopes)
        torch.testing.assert_close(self.forward(*inputs, alibi_slopes=slopes)[:2], expected)

    @pytest.mark.skipif(
        "grad_logsumexp" not in str(aten._flash_attention_backward.default._schema),
        reason="this PyTorch's _flash_attention_backward has no grad_logsumexp",
    )
    def test_lse_gradient_matches_the_reference(self):
        inputs = [x.requires_grad_() for x in make_packed_inputs()]
        out, lse = attend_packed(*inputs, Q_LENGTHS, K_LENGTHS)
        grad_out, grad_lse, unused = torch.randn_like(out), torch.randn_like(lse), torch.empty(0)
        expected = torch.autograd.grad((out, lse), inputs, (grad_out, grad_lse))
        with torch.no_grad():
            saved = *inputs, out, lse, *VARLEN_ARGUMENTS, 0.0, False, unused, unused
            grads = aten._flash_attention_backward(grad_out, *saved, grad_logsumexp=grad_lse)
        torch.testing.assert_close(grads, expected, atol=1e-4, rtol=1e-4)

    @pytest.mark.parametrize(
        "option",
        [
            {"dropout_p": 0.1},
            {"debug_mask": True},
            {"alibi_slopes": torch.ones(2)},
            {"seqused_k": make_int32(4)},
        ],
        ids=lambda option: next(iter(option)),
    )
    def test_unsupported_option_is_rejected(self, option):
        x = torch.randn(1, 9, 2, 8, requires_grad=True)
        with pytest.raises(RuntimeError, match=next(iter(option))):
            self.forward(x, x, x, **option)
