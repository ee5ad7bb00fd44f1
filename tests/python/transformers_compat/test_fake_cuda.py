"""The registered attention, mask and experts functions stay on the device and never synchronize."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import masking_utils as stock

from gpu.fake_tensors import SyncDetector, make_cuda_tensor
from treadle.transformers import attention_forward, create_mask
from treadle.transformers._experts import experts_forward

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def fake_tensors():
    with FakeTensorMode(), SyncDetector():
        yield


@pytest.mark.parametrize("has_tensor_offset", [False, True], ids=["dynamic cache", "static cache"])
def test_mask_arguments_stay_on_the_device(has_tensor_offset):
    options = {
        "q_offset": make_cuda_tensor(dtype=torch.int64) if has_tensor_offset else 4,
        "mask_function": stock.sliding_window_causal_mask_function(3),
        "attention_mask": make_cuda_tensor(2, 9, dtype=torch.bool),
    }
    tensors = create_mask(2, 5, 12, device="cuda", **options).arguments.items()
    on_device = {name for name, x in tensors if isinstance(x, torch.Tensor) and x.is_cuda}
    assert on_device == {"key_mask", "key_range" if has_tensor_offset else "seqused_k"}


@pytest.mark.parametrize("variant", ["packed", "paged", "documents"])
def test_attention_stays_on_the_device(variant):
    x, offsets = make_cuda_tensor(2, 4, 6, 8), make_cuda_tensor(4, dtype=torch.int32)
    pool, table = make_cuda_tensor(10, 4, 4, 8), make_cuda_tensor(3, 2, dtype=torch.int32)
    extras = {
        "packed": {},
        "paged": {"block_table": table, "k_cache": pool, "v_cache": pool.clone()},
        "documents": {"position_bias": make_cuda_tensor(1, 4, 6, 6)},
    }[variant]
    layer = SimpleNamespace(is_causal=True)
    out, _ = attention_forward(layer, x, x, x, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **extras)
    assert (out.shape, out.is_cuda) == ((2, 6, 4, 8), True)


def test_experts_stay_on_the_device():
    disabled_flags = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel")
    weights = {"up_proj": make_cuda_tensor(4, 6, 8), "down_proj": make_cuda_tensor(4, 8, 6)}
    module = SimpleNamespace(
        num_experts=4, act_fn=torch.relu, **weights, **dict.fromkeys(disabled_flags, False)
    )
    out = experts_forward(
        module, make_cuda_tensor(5, 8), make_cuda_tensor(5, 2, dtype=torch.int64), make_cuda_tensor(5, 2)
    )
    assert (out.shape, out.is_cuda) == ((5, 8), True)
