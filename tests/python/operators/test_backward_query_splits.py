"""With many query rows per key block, the backward pass splits the rows across work items.

The splits accumulate dK and dV in a fixed order, so the bits do not depend on the thread count.
"""

import pytest
import torch

import treadle
from treadle import reference

TOKEN_COUNT = 600


def compute_gradients(library, thread_count, dtype, options):
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (
        torch.randn(1, TOKEN_COUNT, head_count, 8, generator=generator).to(dtype)
        for head_count in (12, 2, 2, 12)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    torch.set_num_threads(thread_count)
    if "block_size" in options:
        blocks = torch.randint(-1, 10, (1, TOKEN_COUNT, options["list_heads"], 6), generator=generator)
        out = library.sparse_attention(*inputs, blocks, options["block_size"], causal=True)
    else:
        out = library.attention(*inputs, **options)
    return torch.autograd.grad(out, inputs, dout)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (40, 0)},
        {"causal": True, "seqused_q": torch.tensor([333]), "window": (20, 0)},
        {"block_size": 64, "list_heads": 2},
        {"block_size": 64, "list_heads": 12},
    ],
    ids=str,
)
def test_query_splits_accumulate_in_a_fixed_order(options):
    exact_gradients = compute_gradients(reference, 1, torch.float64, options)
    serial_gradients = compute_gradients(treadle, 1, torch.float32, options)
    parallel_gradients = compute_gradients(treadle, 7, torch.float32, options)
    for exact, serial, parallel in zip(exact_gradients, serial_gradients, parallel_gradients, strict=True):
        assert (serial - exact).norm() <= 1e-5 * exact.norm()
        assert torch.equal(serial, parallel)
