"""Communication among the ranks of a process group in ring order, and collective argument validation."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle._tensors import (
    require_storage,
    require_tensor,
)

_INVALID_DIGEST = -1  # no CRC has this value


class Ring:
    """The ranks of a process group in ring order: rank `r` sends to `r + 1` and receives from `r - 1`."""

    def __init__(self, caller: str, group: dist.ProcessGroup | None) -> None:
        self.caller, self.group = caller, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"{caller}: group must include this process, rank {dist.get_rank()}")

    def get_chunk_indices(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self.size - 1 - rank

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return parts

    @contextmanager
    def exchange_async(self, outgoing: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Sends `outgoing` to the next rank, overlapped with the body of the `with` statement.

        Yields the receive buffers for the previous rank's tensors, which are valid after the body exits.
        """
        if self.size == 1 or not outgoing:
            yield outgoing
            return
        sent = [x.contiguous() for x in outgoing]
        received = [torch.empty_like(x) for x in sent]
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(transfer, x, group=self.group, group_peer=(self.rank + rank_offset) % self.size)
                for transfer, rank_offset, tensors in ((dist.isend, 1, sent), (dist.irecv, -1, received))
                for x in tensors
            ]
        )
        try:
            yield received
        finally:  # Also after an error, so that no pending message reaches the group's next call.
            for pending in transfers:
                pending.wait()

    def require_chunks(self, name: str, x: Tensor, count: int) -> None:
        require_tensor(self.caller, name, x)
        require_storage(self.caller, **{name: x})
        if x.ndim < 2 or x.shape[1] % count:
            raise ValueError(
                f"{self.caller}: {name} must be (batch, seq, ...) with seq a multiple of {count}, "
                f"but has shape {tuple(x.shape)}"
            )

    @contextmanager
    def validate_collectively(self, *shards: Tensor) -> Iterator[dict[str, Any]]:
        """Raises on every rank if the body raises on any, or if the yielded dictionary differs among ranks.

        Otherwise a rank could deadlock, receive a message of the wrong size or apply a different mask.
        """
        device = next((x.device for x in shards if isinstance(x, Tensor)), torch.device("cpu"))
        arguments: dict[str, Any] = {}
        try:
            yield arguments
        except (ValueError, TypeError):
            self.all_gather(torch.full((1,), _INVALID_DIGEST, device=device))
            raise
        description = ", ".join(
            f"{name} {tuple(value.shape)} {value.dtype}" if isinstance(value, Tensor) else f"{name}={value}"
            for name, value in arguments.items()
        )
        self.require_equal(
            torch.full((1,), zlib.crc32(description.encode()), device=device),
            "arguments must be valid, with the same options and the same shapes and dtypes on all ranks",
            f", which has {description}",
        )

    def require_equal(self, x: Tensor, requirement: str, detail: str = "") -> None:
        """Raises on every rank unless `x` is equal on all. On a GPU it asserts without synchronizing."""
        matches = torch.stack([(part == x).all() for part in self.all_gather(x)])
        if not matches.is_cpu:
            torch._assert_async(matches.all(), f"{self.caller}: {requirement}")
        elif mismatched_ranks := [rank for rank, is_match in enumerate(matches.tolist()) if not is_match]:
            raise ValueError(
                f"{self.caller}: {requirement}; ranks {mismatched_ranks} differ from rank {self.rank}{detail}"
            )
