"""Hypothesis strategies for sizes, layouts and storage. Element values come from a drawn PyTorch seed."""

import math

import torch
from hypothesis import strategies as st

import treadle
from operators.layouts import Layout

# Powers of two that cover the SIMD widths and the sizes of query tiles, KV tiles and KV splits.
TILE_SIZES = [4, 8, 16, 32, 64, 128, 256, 512, 1024]


def make_optional(strategy):
    """Returns a strategy that gives None half of the time, however many branches `strategy` has."""
    return st.booleans().flatmap(lambda is_present: strategy if is_present else st.none())


def make_sizes(max_size, min_size=0):
    """Returns a strategy for sizes in `[min_size, max_size]`, biased to tile boundaries and the minimum."""
    boundary_sizes = [
        tile_size + delta
        for tile_size in TILE_SIZES
        for delta in (-1, 0, 1)
        if min_size <= tile_size + delta <= max_size
    ]
    return (
        st.integers(max(1, min_size), max_size)
        | st.sampled_from(boundary_sizes)
        | st.integers(min_size, min_size + 3)
    )


def make_dtypes():
    # Hypothesis draws the first element most often.
    return st.sampled_from([torch.bfloat16, torch.float32, torch.float16])


def make_layouts(orders=("BSND", "BNSD", "TND"), *, paged=True, padded=True):
    return st.builds(
        Layout,
        st.sampled_from(orders),
        make_optional(make_sizes(130, min_size=1)) if paged else st.none(),
        st.integers(0, 2 if padded else 0),
    )


@st.composite
def draw_head_counts(draw):
    """Draws `(query heads, KV heads)`."""
    kv_heads = draw(st.integers(1, 3))
    return kv_heads * draw(st.sampled_from([1, 2, 3, 4, 5, 8, 17])), kv_heads


@st.composite
def draw_nsa_config(draw):
    stride = draw(st.integers(1, 5))
    first_blocks = draw(st.integers(0, 2))
    local_blocks = draw(st.integers(0, 2))
    return treadle.nsa.Config(
        compress_block=stride * draw(st.integers(1, 4)),
        compress_stride=stride,
        select_block=stride * draw(st.integers(1, 5)),
        select_count=max(1, first_blocks + local_blocks + draw(st.integers(0, 4))),
        first_blocks=first_blocks,
        local_blocks=local_blocks,
        window=draw(make_sizes(70, min_size=1)),
        alignment=draw(st.sampled_from(["overlap", "cann"])),
    )


@st.composite
def draw_restrided_call(draw, call):
    """Draws `call` with random strides for each tensor, and with int32 or int64 indices."""

    def restride(label, x):
        if x.dtype == torch.int32 and draw(st.booleans()):
            x = x.long()
        if x.ndim == 0 or draw(st.booleans()):
            return x
        x = _embed_in_garbage(
            x, draw(st.permutations(range(x.ndim))), draw(st.integers(0, 3)), draw(st.integers(1, 2))
        )
        # Broadcasting would leave too few independent elements for a 16-bit error norm, and would copy NaN
        # padding into valid elements.
        may_broadcast = (
            call.dtype == x.dtype == torch.float32 and label not in call.written_labels and x.isfinite().all()
        )
        if may_broadcast and x.numel() > 0 and draw(st.integers(0, 3)) == 3:
            x = x.narrow(draw(st.integers(0, x.ndim - 1)), 0, 1).expand_as(x)
        return x

    return call.map(restride)


def _embed_in_garbage(x, order, margin, stride):
    """Returns a copy of `x` inside a buffer of garbage.

    Its axes are stored in `order`, with an innermost stride of `stride` and `margin` elements before each
    row.
    """
    stored = x.permute(order)
    garbage = math.nan if x.is_floating_point() else True if x.dtype == torch.bool else 99_999
    buffer = x.new_full((*stored.shape[:-1], margin + stride * stored.shape[-1]), garbage)
    return buffer[..., margin::stride].copy_(stored).permute([order.index(axis) for axis in range(x.ndim)])
