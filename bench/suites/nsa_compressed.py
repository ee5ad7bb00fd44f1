"""NSA's decode step over compressed entries: attention, importance scores and top-k."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.baselines.composed_nsa import ComposedStep
from bench.case import Case, Implementation, Row, Run
from bench.machine import cycle_copies
from bench.report import format_duration
from bench.shapes import DTYPE_NAMES, Inputs, make_decode_shape, make_paged_cache
from bench.targets import TREADLE, limit_slowdown, require_speedup
from treadle import reference

CONFIG = treadle.nsa.Config()
PAGE_SIZE = 128
PLAIN = "plain attention"
#: The time reduction that CANN reports for a banded GEMM in place of per-head scoring, by (batch, entries).
CANN_REDUCTIONS = {(15, 1024): 0.299, (15, 2048): 0.387, (10, 4096): 0.498}


def format_composed_name(per_head: bool, dtype: torch.dtype) -> str:
    return f"composed {'per head' if per_head else 'banded'} in {DTYPE_NAMES[dtype]}"


class CompressedDecode:
    """One query per sequence, over shuffled pages of compressed entries."""

    DTYPES = (torch.bfloat16, torch.float32)

    def __init__(self, batch: int, entries: int, cold: bool = True) -> None:
        self.shape = make_decode_shape(16, 1, entries, 192, distinct_value_dim=128, batch=batch)
        inputs = Inputs(self.shape)
        self.q = inputs.q
        *pools, self.table = make_paged_cache(list(inputs.k), list(inputs.v), PAGE_SIZE)
        self.pools = cycle_copies(*pools, cold=cold)
        self.tokens = (entries - 1) * CONFIG.compress_stride + CONFIG.compress_block
        self.seqlens = torch.full((batch,), self.tokens, dtype=torch.int32)
        self.entry_counts = torch.full_like(self.seqlens, entries)
        inputs_fp64 = (tensor.double() for tensor in (inputs.q, inputs.k, inputs.v))
        self.expected_out, self.expected_indices, self.expected_scores = reference.nsa.compressed_attention(
            *inputs_fp64, CONFIG, seqlens=self.seqlens, return_scores=True
        )

    def run_fused(self) -> tuple[Tensor, Tensor]:
        k, v = next(self.pools)
        return treadle.nsa.compressed_attention(
            self.q, k, v, CONFIG, seqlens=self.seqlens, block_table=self.table
        )

    def run_plain(self) -> Tensor:
        k, v = next(self.pools)
        return treadle.attention(self.q, k, v, seqused_k=self.entry_counts, block_table=self.table)

    def prepare_composed(self, per_head: bool, dtype: torch.dtype) -> Run:
        step = ComposedStep(CONFIG, self.shape.keys, self.tokens, per_head=per_head, dtype=dtype)
        return lambda: step(self.q, *next(self.pools), self.table)

    def unpack_output(self, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the output and the selected blocks' fp64 scores, which are insensitive to near ties."""
        out, indices = output
        return out, self.expected_scores.gather(-1, indices.long()).sort().values.to(out.dtype)

    def make_baselines(self) -> list[Implementation]:
        return [
            Implementation(
                format_composed_name(per_head, dtype),
                partial(self.prepare_composed, per_head, dtype),
                self.unpack_output,
                always_repeat=per_head,
            )
            for per_head in (False, True)
            for dtype in self.DTYPES
        ]

    def format_note(self, seconds: Mapping[str, float]) -> str:
        notes = [f"scores and top-k add {seconds[TREADLE] / seconds[PLAIN] - 1:.0%}"]
        names = [format_composed_name(True, dtype) for dtype in self.DTYPES]
        if per_head := [seconds[name] for name in names if name in seconds]:
            cann = CANN_REDUCTIONS.get((self.shape.batch, self.shape.keys))
            cann_note = f" (CANN: {cann:.1%})" if cann else ""
            reduction = 1 - seconds[TREADLE] / min(per_head)
            notes.append(f"{reduction:.1%} less than per head, {format_duration(min(per_head))}{cann_note}")
        return "; ".join(notes)


def make_compressed_case(batch: int, entries: int) -> Case:
    problem = CompressedDecode(batch, entries)
    return Case(
        treadle=Implementation.from_callable(TREADLE, problem.run_fused, unpack=problem.unpack_output),
        baselines=problem.make_baselines(),
        compute_expected=lambda: problem.unpack_output((problem.expected_out, problem.expected_indices)),
        flops=problem.shape.flops,
        traffic=problem.shape.traffic,
        target=require_speedup(5) & limit_slowdown(1.1, PLAIN),
        controls=[Implementation.from_callable(PLAIN, problem.run_plain)],
        note=problem.format_note,
    )


def make_rows() -> Iterator[Row]:
    """`nsa.compressed_attention` from DRAM: 16/1 heads, dims 192/128, shuffled pages of 128, one query.
    "Plain attention" is `treadle.attention` over the same pages, without scores or top-k.

    The composed baselines are PyTorch operators: gather the pages, matmul, softmax, matmul, score, `topk`.
    "Banded" sums the heads' probabilities and multiplies them by the coefficient matrix. "Per head"
    transposes them, applies the band to each head with five strided multiply-adds, and sums the heads.
    The reduction compares Treadle's full operator with the per-head composition in its faster dtype, so it
    includes the gain from fusion. CANN's figure compares two scoring methods inside its fused Ascend
    operator, so the two figures are not directly comparable."""
    for batch, entries in (*CANN_REDUCTIONS, (1, 4096), (4, 3001), (32, 512)):
        yield Row(f"batch {batch}, {entries} entries", partial(make_compressed_case, batch, entries))
