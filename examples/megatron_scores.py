"""Megatron-style attention through `baddbmm`, and the same output from `treadle.attention`.

Tensors are sequence-first, `(seq, batch, heads, dim)`, and the queries follow keys that are already cached.

    python examples/megatron_scores.py --cached 768 --new 256
"""

import argparse

import torch
from torch import Tensor

import treadle


def merge_batch_and_heads(x: Tensor) -> Tensor:
    """Returns `(seq, batch, heads, dim)` as a `(batch * heads, seq, dim)` view, which needs no copy."""
    return x.flatten(1, 2).transpose(0, 1)


def attend_unfused(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Tensor:
    (queries, batch, heads, dim), keys = q.shape, len(k)
    if slopes is None:
        addend, beta = torch.empty(batch * heads, queries, keys), 0  # not read when beta is 0
    else:
        # One bias row per head suffices: the query position adds a constant per row, which softmax cancels.
        addend, beta = slopes.repeat(batch).view(-1, 1, 1) * torch.arange(1 - keys, 1), 1
    scores = treadle.baddbmm(
        addend, merge_batch_and_heads(q), merge_batch_and_heads(k).mT, beta=beta, alpha=dim**-0.5
    )
    causal_mask = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    context = treadle.bmm(scores.masked_fill_(causal_mask, -torch.inf).softmax(-1), merge_batch_and_heads(v))
    return context.transpose(0, 1).unflatten(1, (batch, heads))


def attend_fused(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return treadle.attention(q, k, v, causal=True, alibi_slopes=slopes).transpose(0, 1)


def apply_partial_rotary(x: Tensor, offset: int) -> Tensor:
    """GLM's partial rotary: channels beyond the table's width are unchanged."""
    cos, sin = treadle.rotary_tables(offset + len(x), x.shape[-1] // 2)
    return treadle.rotary(x.transpose(0, 1), cos, sin, offset=offset, interleaved=True).transpose(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cached", type=int, default=768, help="tokens before the first query")
    parser.add_argument("--new", type=int, default=256, help="queries")
    args = parser.parse_args()

    torch.manual_seed(0)
    batch, heads, dim = 2, 12, 64
    q = torch.randn(args.new, batch, heads, dim)
    k, v = torch.randn(2, args.cached + args.new, batch, heads, dim)
    variants = {
        "ALiBi": (q, k, v, treadle.alibi_slopes(heads)),
        "partial rotary": (apply_partial_rotary(q, args.cached), apply_partial_rotary(k, 0), v, None),
    }
    for name, inputs in variants.items():
        expected, out = attend_unfused(*inputs), attend_fused(*inputs)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
        print(f"{name}: the outputs agree within {(out - expected).abs().max():.1e}")
    print(f"treadle.attention avoided {batch * heads * len(q) * len(k) * 4 / 2**20:.1f} MiB of scores")


if __name__ == "__main__":
    main()
