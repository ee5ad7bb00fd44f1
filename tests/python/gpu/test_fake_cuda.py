"""The Python layer keeps CUDA tensors on their device and never synchronizes with it."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import treadle
from gpu.fake_tensors import SyncDetector, make_cuda_tensor, run_backward_formulas
from gpu.programs import PROGRAMS
from operators.catalog import make_example
from treadle import distributed
from treadle.nsa import _layer
from treadle.sdpa import _function

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def fake_mode(monkeypatch):
    """Returns a `FakeTensorMode` to enter, with SDPA's dispatch patched as in a CUDA build."""
    monkeypatch.setattr(_function, "PLAIN_TYPES", (FakeTensor,))
    monkeypatch.setattr(_function, "_MAX_CUDA_HEAD_DIM", 256)
    return FakeTensorMode()


@pytest.fixture
def set_deterministic_mode():
    yield torch.set_deterministic_debug_mode
    torch.set_deterministic_debug_mode("default")


def to_fake_cuda(call):
    return call.map(lambda _, x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_call_copies_to_the_host_or_synchronizes(fake_mode, name):
    program = PROGRAMS[name]()
    with fake_mode, SyncDetector() as detector:
        call = to_fake_cuda(program.call)
        has_gradient = program.is_differentiable and bool(call.differentiable_labels)
        results = (call.with_requires_grad() if has_gradient else call).run(program.function)
        gradients = run_backward_formulas(results[0])
    assert all(x.is_cuda for x in (*results, *gradients))
    assert bool(gradients) == has_gradient
    assert any(operator.startswith("treadle::") for operator in detector.operators)


@pytest.mark.parametrize(
    "synchronize", [lambda x: x.tolist(), torch.nonzero, torch.Tensor.cpu, lambda x: x.new_tensor([1, 2])]
)
def test_synchronization_is_detected(fake_mode, synchronize):
    with fake_mode, SyncDetector(), pytest.raises((RuntimeError, AssertionError)):
        synchronize(make_cuda_tensor(3))


def test_dropout_draws_its_seed_on_the_device(fake_mode):
    call = make_example("attention").replace(dropout_p=0.1)
    with fake_mode, SyncDetector() as detector:
        assert run_backward_formulas(to_fake_cuda(call).with_requires_grad().run()[0])
    assert any("randint" in operator for operator in detector.operators)


def test_mixed_devices_are_rejected(fake_mode):
    with fake_mode, pytest.raises(ValueError, match="attention: sinks is on cpu, but q is on cuda:0"):
        q = make_cuda_tensor(1, 5, 2, 8)
        treadle.attention(q, q, q, sinks=torch.empty(2))


def test_context_parallel_attention_does_not_synchronize(fake_mode, monkeypatch):
    stub_dist = SimpleNamespace(
        get_rank=lambda _: 1,
        get_world_size=lambda _: 3,
        batch_isend_irecv=lambda _: [],
        **dict.fromkeys(("all_gather", "P2POp", "isend", "irecv"), lambda *_, **__: None),
    )
    monkeypatch.setattr("treadle._ring.dist", stub_dist)
    with fake_mode, SyncDetector():
        x = distributed.shard(make_cuda_tensor(2, 24, 4, 8, dtype=torch.bfloat16, requires_grad=True))
        masks = {
            "key_mask": make_cuda_tensor(2, 8, dtype=torch.bool),
            "key_range": make_cuda_tensor(2, 8, 2, dtype=torch.int32),
        }
        gathered = distributed.unshard(
            distributed.attention(x, x, x, causal=True, sinks=make_cuda_tensor(4), **masks)
        )
        assert [x.is_cuda for x in (gathered, *run_backward_formulas(gathered))] == [True] * 6


@pytest.mark.parametrize("name", ["attention", "sparse_attention", "compressed_attention"])
def test_deterministic_mode_accepts_the_backward_pass(fake_mode, set_deterministic_mode, name):
    call = make_example(name)
    with fake_mode:
        set_deterministic_mode("error")
        assert run_backward_formulas(to_fake_cuda(call).with_requires_grad().run()[0])


@pytest.mark.parametrize("deterministic", [False, True])
def test_flash_attn_forwards_deterministic(fake_mode, deterministic):
    with fake_mode, SyncDetector() as detector:
        q = make_cuda_tensor(1, 5, 2, 8, requires_grad=True)
        assert run_backward_formulas(treadle.flash_attn.flash_attn_func(q, q, q, deterministic=deterministic))
    assert any("deterministic_attention" in operator for operator in detector.operators) == deterministic


@pytest.mark.parametrize(
    ("max_head_dim", "dim", "mode", "uses_treadle"),
    [
        (256, 256, "default", True),
        (256, 264, "default", False),
        (256, 64, "error", True),
        (0, 64, "default", False),
    ],
    ids=["supported", "head_dim too large", "deterministic", "build without CUDA"],
)
def test_sdpa_falls_back_to_pytorch_for_unsupported_inputs(
    fake_mode, monkeypatch, set_deterministic_mode, max_head_dim, dim, mode, uses_treadle
):
    monkeypatch.setattr(_function, "_MAX_CUDA_HEAD_DIM", max_head_dim)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *_, **__: None)
    set_deterministic_mode(mode)
    with fake_mode:
        x = make_cuda_tensor(1, 2, 5, dim)
        assert (treadle.scaled_dot_product_attention(x, x, x) is not None) == uses_treadle


def test_device_rotary_tables_of_the_layer_match_rotary_tables():
    tables = _layer._compute_rotary_tables_on_device(70_000, 12, 1e6, torch.device("cpu"))
    torch.testing.assert_close(tables, treadle.rotary_tables(70_000, 12, base=1e6), rtol=0, atol=1e-7)
