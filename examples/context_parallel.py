"""One training step with the sequence split over processes, checked against one process.

torchrun --nproc-per-node 2 examples/context_parallel.py --length 4096
"""

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import treadle
import treadle.distributed

HEADS, KV_HEADS, DIM = 8, 2, 64


class Layer(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM)
        self.sinks = nn.Parameter(torch.randn(HEADS))
        self.tables = treadle.rotary_tables(length, DIM)

    def forward(self, x: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split((HEADS, KV_HEADS, KV_HEADS), dim=2)
        q, k = (treadle.rotary(t, *self.tables, positions=positions) for t in (q, k))
        return attention(q, k, v, causal=True, sinks=self.sinks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--length", type=int, default=4096, help="a multiple of twice the number of processes"
    )
    length = parser.parse_args().length

    dist.init_process_group("gloo")
    torch.manual_seed(0)  # the same weights and data on every rank
    layer = Layer(length)
    x, positions = torch.randn(1, length, HEADS * DIM), torch.arange(length).unsqueeze(0)

    # A shard's tokens are not consecutive, so their positions are sharded with them.
    local_x, local_positions = treadle.distributed.shard(x), treadle.distributed.shard(positions)
    local_out = layer(local_x, local_positions, treadle.distributed.attention)
    gradients = torch.autograd.grad(local_out.square().sum() / length, list(layer.parameters()))
    for gradient in gradients:
        dist.all_reduce(gradient)
    out = treadle.distributed.unshard(local_out.detach())

    if dist.get_rank() == 0:
        expected = layer(x, positions, treadle.attention)
        expected_gradients = torch.autograd.grad(expected.square().sum() / length, list(layer.parameters()))
        torch.testing.assert_close((out, gradients), (expected, expected_gradients), atol=1e-5, rtol=1e-4)
        print(f"{dist.get_world_size()} ranks of {local_x.shape[1]} tokens: output and gradients match")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
