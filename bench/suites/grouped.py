"""The mixture-of-experts operators."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from bench.case import Case, Implementation, Row
from bench.machine import count_copies, cycle_copies
from bench.shapes import DTYPE_NAMES, format_dtype_suffix, make_random_tensor
from bench.targets import (
    TREADLE,
    Target,
    make_compute_bound_target,
    make_memory_bound_target,
    require_bandwidth_fraction,
)

SAMPLED_COLUMNS = 64


def draw_group_sizes(rows: int, groups: int, skewed: bool = False) -> Tensor:
    """Assigns `rows` to `groups` at random. If `skewed`, group i has weight 1 / i^2: about 60% for i = 1."""
    probabilities = torch.arange(1.0, groups + 1) ** (-2 if skewed else 0)
    return torch.bincount(torch.multinomial(probabilities, rows, replacement=True), minlength=groups)


def sample_columns(tensor: Tensor) -> Tensor:
    return tensor[..., -SAMPLED_COLUMNS:]


def multiply_per_expert(x: Tensor, weight: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), weight.shape[-1], dtype=dtype)
    for expert, (rows, result) in enumerate(zip(x.to(dtype).split(sizes), out.split(sizes), strict=True)):
        if sizes[expert]:
            torch.mm(rows, weight[expert].to(dtype), out=result)
    return out.to(x.dtype)


def make_matmul_case(
    rows: int,
    weight_shape: tuple[int, int, int],
    target: Target | None,
    transposed: bool = False,
    skewed: bool = False,
) -> Case:
    experts, k, n = weight_shape
    x = make_random_tensor(rows, k)
    weight = make_random_tensor(experts, n, k).mT if transposed else make_random_tensor(experts, k, n)
    sizes = draw_group_sizes(rows, experts, skewed)
    ends, size_list = sizes.cumsum(0, dtype=torch.int32), sizes.tolist()
    active_fraction = int(sizes.count_nonzero()) / experts
    # Only the weights of experts with rows are read, so those alone must exceed the caches.
    min_copy_count = round(2 / active_fraction)
    weights = cycle_copies(weight, min_count=min_copy_count)
    return Case(
        treadle=Implementation.from_callable(
            TREADLE, lambda: treadle.grouped_matmul(x, *next(weights), ends=ends)
        ),
        baselines=[
            Implementation.from_callable("grouped_mm", lambda: F.grouped_mm(x, *next(weights), offs=ends)),
            Implementation.from_callable(
                "mm per expert", lambda: multiply_per_expert(x, *next(weights), size_list, x.dtype)
            ),
            Implementation.from_callable(
                "mm per expert in fp32",
                lambda: multiply_per_expert(x, *next(weights), size_list, torch.float32),
            ),
        ],
        compute_expected=lambda: multiply_per_expert(
            x.double(), sample_columns(weight), size_list, torch.float64
        ),
        sample=sample_columns,
        flops=2.0 * rows * k * n,
        traffic=active_fraction * weight.nbytes + rows * (k + n) * x.itemsize,
        target=target,
        native_arguments={
            "workload": "grouped_matmul",
            "copies": count_copies(weight, min_count=min_copy_count),
            "dtype": DTYPE_NAMES[x.dtype],
            "sizes": size_list,
            "k": k,
            "n": n,
            "transposed": transposed,
        },
    )


def make_matmul_rows() -> Iterator[Row]:
    """`grouped_matmul` with weights read from DRAM, and rows assigned to experts at random."""
    example = (32, 1024, 2048)
    small_m_target, medium_m_target, large_m_target = (
        make_memory_bound_target(0.85),
        make_compute_bound_target(3),
        make_compute_bound_target(1.4),
    )
    for rows, weight_shape, target, variant in (
        (4, example, small_m_target, ""),
        (32, example, small_m_target, ""),
        (32, example, small_m_target, "transposed"),
        (512, example, medium_m_target, ""),
        (512, example, medium_m_target, "transposed"),
        (512, example, medium_m_target, "skewed"),
        (4096, example, large_m_target, ""),
        (4096, example, large_m_target, "transposed"),
        (128, (8, 2880, 2880), medium_m_target, ""),
        (1000, (64, 2048, 768), medium_m_target, ""),
    ):
        name = "{} experts, {}x{}, ".format(*weight_shape) + f"{rows} rows" + (variant and f", {variant}")
        options = {variant: True} if variant else {}
        yield Row(name, partial(make_matmul_case, rows, weight_shape, target, **options))


def split_and_sum(grad: Tensor, sizes: list[int]) -> Tensor:
    return torch.stack([group.sum(0) for group in grad.split(sizes)])


def make_bias_grad_case(
    rows: int,
    width: int,
    groups: int,
    skewed: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    operator: Callable[[Tensor, Tensor], Tensor] = lambda grad, ends: treadle.grouped_bias_add_grad(
        grad, ends=ends
    ),
) -> Case:
    grad, sizes = make_random_tensor(rows, width, dtype=dtype), draw_group_sizes(rows, groups, skewed)
    ends, size_list, row_indices = sizes.cumsum(0), sizes.tolist(), torch.arange(rows)
    starts, grads = ends - sizes, cycle_copies(grad)
    return Case(
        treadle=Implementation.from_callable(TREADLE, lambda: operator(*next(grads), ends)),
        baselines=[
            Implementation.from_callable("split and sum", lambda: split_and_sum(*next(grads), size_list)),
            Implementation.from_callable(
                "embedding_bag", lambda: F.embedding_bag(row_indices, *next(grads), starts, mode="sum")
            ),
        ],
        compute_expected=lambda: split_and_sum(sample_columns(grad).double(), size_list),
        sample=sample_columns,
        traffic=(rows + groups) * width * grad.itemsize,
        target=require_bandwidth_fraction(0.9),
    )


def make_bias_grad_rows() -> Iterator[Row]:
    """`grouped_bias_add_grad` from DRAM. With skewed groups, one holds about 60% of the rows."""
    for rows, width, groups, skewed, dtype in (
        (16384, 2880, 32, False, torch.bfloat16),
        (16384, 2880, 32, True, torch.bfloat16),
        (16384, 1024, 2048, False, torch.bfloat16),
        (16384, 1024, 2048, True, torch.bfloat16),
        (16384, 2880, 1, False, torch.bfloat16),
        (5000, 5760, 128, False, torch.bfloat16),
        (16384, 2880, 32, False, torch.float16),
        (16384, 1024, 32, False, torch.float32),
    ):
        name = f"{rows}x{width} in {groups} {'skewed ' * skewed}group{'s' * (groups > 1)}"
        name += format_dtype_suffix(dtype)
        yield Row(name, partial(make_bias_grad_case, rows, width, groups, skewed, dtype))
