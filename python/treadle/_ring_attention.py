"""The schedule of ring attention, and its forward and backward passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._attention import attention_backward, attention_forward
from treadle._autograd import reject_second_derivative
from treadle._ring import Ring
from treadle._tensors import (
    allocate_rows_like,
)


class _ChunkPair(NamedTuple):
    """One of this rank's two query chunks, with one of the current KV shard's two key chunks.

    Pairs are computed in fp32, because rounding partial results to 16 bits would lose accuracy when they
    cancel.
    """

    rows: slice
    keys: slice
    k: Tensor
    v: Tensor
    options: dict[str, Any]


@dataclass(frozen=True)
class RingSchedule:
    """The chunk pairs that this rank computes at each ring step, and the options of each."""

    ring: Ring
    query_chunk_size: int
    key_chunk_size: int
    options: dict[str, Any]

    def get_local_kv(self, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """Returns the tensors that rotate among the ranks: `k`, `v` and, if present, the key mask."""
        key_mask = self.options["key_mask"]
        return (k, v) if key_mask is None else (k, v, key_mask)

    def iterate_chunk_pairs(
        self, step: int, k: Tensor, v: Tensor, key_mask: Tensor | None = None
    ) -> Iterator[_ChunkPair]:
        sinks, key_range = self.options["sinks"], self.options["key_range"]
        ring, query_size, key_size = self.ring, self.query_chunk_size, self.key_chunk_size
        for query_half, query_index in enumerate(ring.get_chunk_indices(ring.rank)):
            rows = slice(query_half * query_size, (query_half + 1) * query_size)
            first_position = query_index * query_size + 2 * ring.size * (key_size - query_size)
            for key_half, key_index in enumerate(ring.get_chunk_indices((ring.rank - step) % ring.size)):
                keys = slice(key_half * key_size, (key_half + 1) * key_size)
                first_key = key_index * key_size
                # Each query chunk has one diagonal pair, which is never skipped and alone gets the sinks.
                is_diagonal = step == 0 and key_half == query_half
                if not is_diagonal and not self._has_visible_keys(first_position - first_key):
                    continue
                options = self.options | {
                    "sinks": sinks if is_diagonal else None,
                    "key_mask": None if key_mask is None else key_mask[:, keys],
                    "key_range": None if key_range is None else key_range[:, rows].clamp(min=0) - first_key,
                    "query_offset": first_position - first_key - (key_size - query_size),
                }
                yield _ChunkPair(rows, keys, k[:, keys].float(), v[:, keys].float(), options)

    def _has_visible_keys(self, first_position: int) -> bool:
        """Whether the causal and window masks leave any key of a chunk visible to a query chunk.

        `first_position` is the position of the first query, relative to the first key.
        """
        left, right = self.options["window"]
        right = 0 if self.options["causal"] else right
        if right is not None and first_position + self.query_chunk_size - 1 + right < 0:
            return False
        return left is None or bool(first_position - left < self.key_chunk_size)


def _merge_partial_result(out: Tensor, stats: Tensor, part: Tensor, part_stats: Tensor) -> None:
    """Merges the result for additional keys into the fp32 `out` and `stats`, in place.

    Unlike `merge_attention`, it keeps each row's maximum and log-sum separate, as the backward pass requires.
    """
    maxima, log_sums = torch.stack((stats, part_stats)).unbind(-1)
    is_empty, row_max = maxima.isneginf(), maxima.amax(0)
    log_weights = (maxima - row_max + log_sums).masked_fill(is_empty, -torch.inf)
    log_sum = log_weights.logsumexp(0)
    old_weight, new_weight = (log_weights - log_sum).exp().masked_fill(is_empty, 0).mT.unsqueeze(-1)
    out.mul_(old_weight).addcmul_(part, new_weight)
    stats.copy_(torch.stack((row_max, log_sum), dim=-1))


def _compute_forward(schedule: RingSchedule, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns fp32 `out` and `stats`. Both passes hold only the current KV shard and the one in transit."""
    ring, (batch, rows, heads, _) = schedule.ring, q.shape
    out = torch.zeros_like(allocate_rows_like(q, v.shape[3]), dtype=torch.float32)
    stats = out.new_full((batch, heads, rows, 2), -torch.inf)
    current_kv = schedule.get_local_kv(k, v)
    for step in range(ring.size):
        with ring.exchange_async(current_kv if step + 1 < ring.size else ()) as next_kv:
            for pair in schedule.iterate_chunk_pairs(step, *current_kv):
                part, _, part_stats = attention_forward(
                    q[:, pair.rows].float(), pair.k, pair.v, **pair.options
                )
                _merge_partial_result(out[:, pair.rows], stats[:, :, pair.rows], part, part_stats)
        current_kv = next_kv
    return out, stats


def _compute_gradients(
    schedule: RingSchedule,
    dout: Tensor,
    dlse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
) -> list[Tensor]:
    """Returns fp32 `dq`, `dk` and `dv`. With the merged `stats`, each pair's contribution is exact."""
    ring, current_kv = schedule.ring, schedule.get_local_kv(k, v)
    dq = torch.zeros_like(q, dtype=torch.float32)
    # A shard's dk and dv rotate one step behind it, accumulate each rank's contribution, and end on the rank
    # that owns the shard.
    totals: Sequence[Tensor] = ()
    for step in range(ring.size):
        dk, dv = stats.new_zeros(k.shape), stats.new_zeros(v.shape)
        with (
            ring.exchange_async(current_kv if step + 1 < ring.size else ()) as next_kv,
            ring.exchange_async(totals) as received_totals,
        ):
            for rows, keys, k_chunk, v_chunk, options in schedule.iterate_chunk_pairs(step, *current_kv):
                dout_chunk, q_chunk, out_chunk = (x[:, rows].float() for x in (dout, q, out))
                partial_gradients = attention_backward(
                    dout_chunk,
                    dlse[:, :, rows],
                    q_chunk,
                    k_chunk,
                    v_chunk,
                    out_chunk,
                    stats[:, :, rows],
                    **options,
                )
                for total, partial_gradient in zip(
                    (dq[:, rows], dk[:, keys], dv[:, keys]), partial_gradients[:3], strict=True
                ):
                    total.add_(partial_gradient)
        totals = (dk.add_(received_totals[0]), dv.add_(received_totals[1])) if received_totals else (dk, dv)
        current_kv = next_kv
    with ring.exchange_async(totals) as local_totals:
        return [dq, *local_totals]


def _compute_sink_gradient(sinks: Tensor, dout: Tensor, dlse: Tensor, out: Tensor, stats: Tensor) -> Tensor:
    """Computes `dsinks` from the merged results. The kernel would need all of a row's keys in one call."""
    row_max, log_sum = stats.unbind(-1)
    probability = (sinks.unsqueeze(-1) - row_max - log_sum).exp()
    return (probability * (dlse - (dout * out).sum(-1).mT)).masked_fill(row_max.isneginf(), 0).sum((0, 2))


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: RingSchedule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, stats = _compute_forward(schedule, q, k, v)
        ctx.schedule = schedule
        # The schedule's tensors are saved too, so that autograd detects an in-place change to one.
        ctx.save_for_backward(
            q, k, v, out, stats, *(x for x in schedule.options.values() if isinstance(x, Tensor))
        )
        return out.to(q.dtype), stats.sum(-1)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        sources, sinks = (dout, dlse, *ctx.saved_tensors), ctx.schedule.options["sinks"]
        with torch.no_grad():
            gradients = _compute_gradients(ctx.schedule, *sources[:7])
            if sinks is not None:
                gradients.append(_compute_sink_gradient(sinks, dout, dlse, *sources[5:7]))
        if torch.is_grad_enabled():
            gradients = reject_second_derivative(ctx.schedule.ring.caller, gradients, sources)
        return (None, *gradients) if sinks is not None else (None, *gradients, None)
