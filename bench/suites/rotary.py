"""Rotary position embedding."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.case import Case, Implementation, Row, Run
from bench.machine import cycle_copies
from bench.shapes import format_dtype_suffix, make_random_tensor
from bench.targets import TREADLE, limit_slowdown
from treadle import reference

COPY = "copy"
SAMPLED_HEADS = 2


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], dim=-1)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)], dim=-1).flatten(-2)


def rotate_as_complex(x: Tensor, phasors: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * phasors).flatten(-2).to(x.dtype)


def make_baselines(
    xs: Iterator[tuple[Tensor, ...]], cos: Tensor, sin: Tensor, interleaved: bool
) -> list[Implementation]:
    cos, sin = cos[:, None], sin[:, None]
    formula, phasors = rotate_pairs if interleaved else rotate_halves, torch.complex(cos, sin)
    cast_tables = [table.to(next(xs)[0].dtype) for table in (cos, sin)]

    def prepare_compiled() -> Run:
        torch.compiler.reset()
        compiled = torch.compile(formula, dynamic=False, fullgraph=True)
        compiled(*next(xs), cos, sin)
        return lambda: compiled(*next(xs), cos, sin)

    implementations = [
        Implementation.from_callable("eager", lambda: formula(*next(xs), *cast_tables)),
        Implementation("torch.compile", prepare_compiled, slow=True),
    ]
    if interleaved:
        implementations.append(
            Implementation.from_callable(
                "complex multiplication", lambda: rotate_as_complex(*next(xs), phasors)
            )
        )
    return implementations


def make_rotary_case(
    sizes: tuple[int, int, int],
    dtype: torch.dtype = torch.bfloat16,
    interleaved: bool = False,
    inplace: bool = False,
    partial_rotary: bool = False,
) -> Case:
    tokens, _, dim = sizes
    x = make_random_tensor(1, *sizes, dtype=dtype)
    cos, sin = treadle.rotary_tables(tokens, dim // 2 if partial_rotary else dim)
    xs = cycle_copies(x)
    treadle_xs = cycle_copies(x.clone()) if inplace else xs
    options = {"interleaved": interleaved, "inplace": inplace}

    def sample(tensor: Tensor) -> Tensor:
        return tensor[:, :, -SAMPLED_HEADS:]

    return Case(
        treadle=Implementation.from_callable(
            TREADLE, lambda: treadle.rotary(*next(treadle_xs), cos, sin, **options)
        ),
        baselines=make_baselines(xs, cos, sin, interleaved),
        compute_expected=lambda: reference.rotary(
            sample(x).double(), cos.double(), sin.double(), interleaved=interleaved
        ),
        sample=sample,
        traffic=2 * x.nbytes,
        target=limit_slowdown(1.5, COPY),
        controls=[Implementation.from_callable(COPY, lambda: next(xs)[0].clone())],
    )


def make_rows() -> Iterator[Row]:
    """Tokens x heads x dim, from DRAM. The copy is `x.clone()`. Throughput counts bytes read and written.
    In the row "inplace", only Treadle works in place."""
    example = (2048, 32, 128)
    for sizes, dtype, variant in (
        (example, torch.bfloat16, ""),
        (example, torch.bfloat16, "interleaved"),
        (example, torch.bfloat16, "inplace"),
        (example, torch.bfloat16, "partial_rotary"),
        (example, torch.float16, ""),
        ((1024, 32, 128), torch.float32, ""),
        ((2048, 64, 64), torch.bfloat16, ""),
        ((3001, 8, 80), torch.bfloat16, ""),
    ):
        name = (
            "x".join(map(str, sizes))
            + (variant and f", {variant.replace('_', ' ')}")
            + format_dtype_suffix(dtype)
        )
        options = {variant: True} if variant else {}
        yield Row(name, partial(make_rotary_case, sizes, dtype, **options))
