"""The selection of rows from the other suites that docs/benchmarks.md shows."""

import dataclasses
import pkgutil
from collections.abc import Iterator

from bench.case import Row
from bench.suites import SUITES

#: Row names by suite. The selection includes the lowest speed-ups, and avoids rows that take minutes.
ROW_NAMES = {
    "prefill": (
        "32/8 heads, 512 tokens, dim 128",
        "16/4 heads, 2048 tokens, dim 128",
        "32/4 heads, 2048 tokens, dim 64",
        "4/1 heads, 8192 tokens, dim 64",
    ),
    "prefill-dtypes": ("16/4 heads, 2048 tokens, dim 128, fp32", "16/4 heads, 2048 tokens, dim 128, fp16"),
    "short": ("12/12 heads, batch 8, 128 tokens, dim 64, not causal",),
    "gpt-oss": (
        "64/8 heads, 2048 tokens, dim 64, sinks",
        "64/8 heads, 2048 tokens, dim 64, sinks, window 128",
    ),
    "training": (
        "8/8 heads, 1024 tokens, dim 128",
        "16/4 heads, 1000 tokens, dim 128",
        "64/8 heads, 1024 tokens, dim 64, sinks, window 128",
    ),
    "decode": (
        "32/8 heads, 8192 keys, dim 128",
        "32/8 heads, 8192 keys, dim 128, BNSD",
        "32/8 heads, 8192 keys, dim 128, pages of 16",
        "32/32 heads, 2048 keys, dim 128",
        "64/8 heads, 8192 keys, dim 64, sinks",
    ),
    "small-decode": ("32/8 heads, 128 keys, dim 128",),
    "nsa": ("prefill, 16/1 heads, 8192 tokens, dim 128", "decode, 16/1 heads, 16384 keys, dim 128"),
    "nsa-compressed": ("batch 15, 1024 entries",),
    "baddbmm": ("32x512x512x128", "32x512x512x128, scores", "32x512x512x128, fp32"),
    "grouped-matmul": (
        "32 experts, 1024x2048, 4 rows",
        "32 experts, 1024x2048, 512 rows",
        "32 experts, 1024x2048, 4096 rows",
    ),
    "bias-grad": ("16384x2880 in 32 groups",),
    "rotary": ("2048x32x128", "2048x64x64"),
    "compat": ("cann.nsa_compress_attention_infer: batch 1, 128 entries",),
    "model": ("decode, 4-layer Llama, 128 tokens, 1 sequence",),
}


def make_rows() -> Iterator[Row]:
    """Representative rows of the other suites. Each name starts with its suite."""
    for suite, names in ROW_NAMES.items():
        rows = {row.name: row for row in pkgutil.resolve_name(SUITES[suite])()}
        for name in names:
            yield dataclasses.replace(rows[name], name=f"{suite}: {name}")
