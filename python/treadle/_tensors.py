"""Output allocation, and the argument checks that must run in Python. The C++ operators check the rest."""

import torch
from torch import Tensor

from treadle import _core

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Other subclasses (CausalBias, DTensor, jagged and fake tensors) override operators, so they need dispatch.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# PyTorch's CPU allocator reports a failure as a plain RuntimeError that contains one of these.
_ALLOCATION_FAILURES = ("DefaultCPUAllocator:", "Storage size calculation overflowed")


class AllocationError(MemoryError, RuntimeError):
    """A tensor does not fit in memory. Code that retries with a smaller batch catches the second base."""


def require_tensor(operator: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{operator}: {name} must be a tensor, but is {type(value).__name__}")


def require_rank(operator: str, name: str, value: Tensor, *ranks: int) -> None:
    if not isinstance(value, Tensor) or value.ndim not in ranks:
        require_tensor(operator, name, value)
        expected = " or ".join([str(rank) for rank in ranks])
        raise ValueError(f"{operator}: {name} must have {expected} axes, but has shape {tuple(value.shape)}")


def require_storage(operator: str, **tensors: object) -> None:
    """Rejects tensors whose storage was freed. PyTorch's own operators would crash when reading them."""
    if torch.compiler.is_compiling():
        return
    for name, tensor in tensors.items():
        if type(tensor) in PLAIN_TYPES and not _core.has_storage(tensor):
            raise ValueError(f"{operator}: {name} has elements but no data, as its storage has been freed")


def require_constant(operator: str, name: str, value: object) -> None:
    """Rejects a scalar that requires a gradient, which the conversion to a float would drop."""
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{operator}: {name} must be a number, but is a tensor that requires a gradient; "
            "detach it, or apply it with a PyTorch operator"
        )


def require_real(operator: str, name: str, value: object) -> None:
    """`require_constant` that also rejects a bool, which indicates a misplaced positional argument."""
    if value is None or type(value) is float:
        return
    # The dtype covers the scalars of NumPy and PyTorch.
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{operator}: {name} must be a number, but is a bool ({value})")
    require_constant(operator, name, value)


def raise_if_out_of_memory(operator: str, error: Exception) -> None:
    """Raises `AllocationError` if `error` is a failure of PyTorch's CPU allocator."""
    if not isinstance(error, MemoryError) and any(failure in str(error) for failure in _ALLOCATION_FAILURES):
        raise AllocationError(f"{operator}: out of memory: {error}") from None


def reject_gradients(operator: str, **tensors: Tensor | None) -> None:
    """Rejects tensors that require a gradient, for in-place operators that have no autograd formula."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if getattr(tensor, "requires_grad", False):
                raise ValueError(
                    f"{operator}: {name} requires a gradient, but an in-place write is not differentiable; "
                    "use torch.no_grad()"
                )


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python can read the values of `tensor` without a device synchronization or a graph break."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or torch._C._is_tracing())


def allocate_rows_like(rows: Tensor, channel_count: int) -> Tensor:
    """Returns an uninitialized tensor with the stride order of `rows` and a last axis of `channel_count`."""
    if rows.shape[-1] == channel_count:
        return torch.empty_like(rows)
    shape = (*rows.shape[:-1], channel_count)
    if rows.is_contiguous():
        return rows.new_empty(shape)
    order = sorted(range(rows.ndim), key=lambda axis: -rows.stride()[axis])
    return torch.empty_permuted(shape, order, dtype=rows.dtype, device=rows.device)


def allocate_residual(out: Tensor) -> Tensor | None:
    """Allocates the rounding residual of a 16-bit attention output, which the backward pass needs."""
    return None if out.dtype == torch.float32 else torch.empty_like(out)


def allocate_row_stats(rows: Tensor, *trailing_shape: int) -> Tensor:
    """Returns uninitialized fp32 per-row values, such as the lse, for dense or packed `rows`.

    The shape is `(B, H, S, *trailing_shape)` or `(H, T, *trailing_shape)`.
    """
    *batch, tokens, heads, _ = rows.shape
    return rows.new_empty((*batch, heads, tokens, *trailing_shape), dtype=torch.float32)
