"""CANN's `nsa_compress_attention_infer`, translated to `treadle.nsa.compressed_attention`.

CANN takes each sequence's count of compressed entries, whereas Treadle derives it from a length in tokens. So
each run of queries gets the token length that makes the same entries visible as in CANN.
"""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from treadle._compat import translate_errors
from treadle._tensors import require_storage
from treadle.nsa._config import Config
from treadle.nsa._operators import compressed_attention

_FORCED_BLOCK_COUNT = 3  # Every index list begins with the first block and the last two.


class _Array(Protocol):
    """A tensor or a NumPy array."""

    def tolist(self) -> Any: ...


Counts = Sequence[int] | _Array


class _QueryRun(NamedTuple):
    """Consecutive queries of one sequence, which are passed to Treadle as a separate sequence."""

    sequence: int
    query_count: int
    length: int


@translate_errors(
    q="query",
    k_cmp="key",
    v_cmp="value",
    scale="scale_value",
    compress_block="compress_block_size",
    select_block="select_block_size",
    seqlens="the token count of actual_cmp_seq_kvlen",
)
def nsa_compress_attention_infer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale_value: float,
    head_num: int,
    key_value_head_num: int,
    select_block_size: int,
    select_block_count: int,
    page_block_size: int,
    compress_block_size: int,
    compress_stride: int,
    *,
    layout: str = "TND",
    atten_mask: Tensor | None = None,
    block_table: Tensor | None = None,
    topk_mask: Tensor | None = None,
    actual_seq_qlen: Counts | None = None,
    actual_cmp_seq_kvlen: Counts | None = None,
    actual_sel_seq_kvlen: Counts | None = None,
) -> tuple[Tensor, Tensor]:
    """CANN's `nsa_compress_attention_infer`: attention over paged compressed entries, and top-k selection.

    The `actual_*` arguments hold one count per sequence. They are read on the host, so with CUDA tensors pass
    them as lists to avoid a synchronization.

    Args:
        query: `(T, head_num, D)` if `layout` is `"TND"`, or `(B, S, head_num, D)` if it is `"BSND"`.
        key, value: Pools of compressed entries, `(pages, page_block_size, key_value_head_num * dim)`.
        scale_value: Multiplies the scores.
        select_block_size, select_block_count, compress_block_size, compress_stride: The `select_block`,
            `select_count`, `compress_block` and `compress_stride` of `treadle.nsa.Config`.
        atten_mask: If not `None`, masks the last entry for queries that precede its end. Its values are not
            read.
        block_table: `(B, max_pages)` page indices. Required.
        topk_mask: Must be `None`.
        actual_seq_qlen: Query counts. The default is 1 for TND and `S` for BSND.
        actual_cmp_seq_kvlen: Compressed entry counts. Required.
        actual_sel_seq_kvlen: Token counts. Required with `atten_mask` if a sequence has several queries.

    Returns:
        `(out, topk_indices)`. `out` is shaped like `query`, with the head dimension of `value`.
        `topk_indices` is int32 `(..., key_value_head_num, select_block_count)`: the first block, the last
        two, and then the others by descending score.

    Example:
        >>> query, pool = torch.randn(1, 2, 8), torch.randn(1, 16, 8)
        >>> out, topk_indices = treadle.cann.nsa_compress_attention_infer(
        ...     query, pool, pool, 8**-0.5, head_num=2, key_value_head_num=1, select_block_size=4,
        ...     select_block_count=3, page_block_size=16, compress_block_size=4, compress_stride=2,
        ...     block_table=torch.tensor([[0]]), actual_cmp_seq_kvlen=[15],
        ... )  # fmt: skip
        >>> topk_indices.tolist()
        [[[0, 6, 7]]]
    """
    if topk_mask is not None:
        raise ValueError("topk_mask must be None: it is reserved in CANN and has no effect")
    if block_table is None or block_table.ndim != 2:
        actual_shape = None if block_table is None else tuple(block_table.shape)
        raise ValueError(f"block_table must be a (batch, pages) tensor, but is {actual_shape}")
    if select_block_count < 1:
        raise ValueError(f"select_block_count must be positive, but is {select_block_count}")
    batch = block_table.shape[0]
    query_counts = _get_query_counts(query, layout, head_num, actual_seq_qlen, batch)
    k = _split_heads("key", key, page_block_size, key_value_head_num)
    v = _split_heads("value", value, page_block_size, key_value_head_num)
    # Treadle's top-k may include the last two blocks or the one after them. With one extra slot, it still
    # contains every block that CANN selects by score.
    cfg = Config(
        compress_block=compress_block_size,
        compress_stride=compress_stride,
        select_block=select_block_size,
        select_count=select_block_count + 1,
        first_blocks=1,
        local_blocks=0,
        alignment="cann",
    )
    entry_counts = _parse_counts("actual_cmp_seq_kvlen", actual_cmp_seq_kvlen, batch)
    covered_lengths = [(count - 1) * compress_stride + compress_block_size for count in entry_counts]
    block_counts = [-(-tokens // select_block_size) for tokens in covered_lengths]
    _check_block_counts(entry_counts, block_counts, select_block_count)
    lengths = [
        tokens + count for tokens, count in zip(covered_lengths, query_counts, strict=True)
    ]  # all entries visible
    if atten_mask is not None and max(query_counts, default=0) > 1:
        # CANN applies the mask only to sequences of several queries.
        mask_lengths = _parse_counts("actual_sel_seq_kvlen", actual_sel_seq_kvlen, batch)
        lengths = [mask_lengths[b] if query_counts[b] > 1 else lengths[b] for b in range(batch)]

    runs = _split_query_runs(query_counts, covered_lengths, lengths, compress_stride)
    used_rows = _find_used_rows(query, query_counts) if layout == "BSND" else None
    q = query.flatten(0, -3) if used_rows is None else query.flatten(0, 1).index_select(0, used_rows)
    out, candidates, scores = _attend(q, k, v, cfg, scale_value, block_table, runs)
    row_blocks = [count for count, rows in zip(block_counts, query_counts, strict=True) for _ in range(rows)]
    indices = _sort_in_cann_order(candidates, scores, row_blocks, select_block_count)
    if layout == "TND":
        return out, indices
    return _unpack_to_dense(out, query, used_rows, padding=0), _unpack_to_dense(
        indices, query, used_rows, padding=-1
    )


def _parse_counts(name: str, counts: Counts | None, batch: int) -> list[int]:
    require_storage("nsa_compress_attention_infer", **{name: counts})
    values = counts.tolist() if counts is not None and hasattr(counts, "tolist") else counts
    if (
        not isinstance(values, Sequence)
        or len(values) != batch
        or not all(isinstance(count, Integral) and int(count) >= 0 for count in values)
    ):
        raise ValueError(f"{name} must hold {batch} counts, one for each row of block_table, but is {values}")
    return [int(count) for count in values]


def _get_query_counts(
    query: Tensor, layout: str, heads: int, actual_seq_qlen: Counts | None, batch: int
) -> list[int]:
    if layout not in ("TND", "BSND"):
        raise ValueError(f"layout must be TND or BSND, but is {layout!r}")
    shape = tuple(query.shape)
    if len(shape) != len(layout) or shape[-2] != heads:
        raise ValueError(f"query must be {layout} with head_num = {heads} heads, but has shape {shape}")
    if actual_seq_qlen is None:
        counts = [1 if layout == "TND" else shape[1]] * batch
    else:
        counts = _parse_counts("actual_seq_qlen", actual_seq_qlen, batch)
    is_valid = (
        sum(counts) == shape[0]
        if layout == "TND"
        else batch == shape[0] and max(counts, default=0) <= shape[1]
    )
    if not is_valid:
        raise ValueError(
            f"query of shape {shape} does not hold sequences of actual_seq_qlen = {counts} queries"
        )
    return counts


def _split_heads(name: str, pool: Tensor, page_size: int, heads: int) -> Tensor:
    if pool.ndim != 3 or pool.shape[1] != page_size or heads < 1 or pool.shape[2] % heads:
        raise ValueError(
            f"{name} must be (pages, page_block_size = {page_size}, key_value_head_num = {heads} times dim), "
            f"but has shape {tuple(pool.shape)}"
        )
    return pool.view(*pool.shape[:2], heads, pool.shape[2] // heads)


def _check_block_counts(entry_counts: list[int], block_counts: list[int], select_block_count: int) -> None:
    min_block_count = max(_FORCED_BLOCK_COUNT, select_block_count)
    for sequence, (count, available) in enumerate(zip(entry_counts, block_counts, strict=True)):
        if count == 0 or available < min_block_count:
            raise ValueError(
                f"actual_cmp_seq_kvlen[{sequence}] is {count}, which spans {available if count else 0} "
                f"selection blocks, but select_block_count = {select_block_count} "
                f"needs at least {min_block_count}"
            )


def _split_query_runs(
    query_counts: list[int], covered_lengths: list[int], lengths: list[int], stride: int
) -> list[_QueryRun]:
    """Splits each sequence's queries into runs, and computes the token length to pass for each run.

    In CANN, all entries are visible to a query at or after token `covered_lengths[b] - 1`, and all but the
    last to an earlier one. Treadle's mask agrees only within `stride` tokens of that boundary. So a run has
    at most `stride` queries, and its length is clamped to the boundary such that no query crosses it.
    """
    runs = []
    for sequence, (count, end, length) in enumerate(zip(query_counts, covered_lengths, lengths, strict=True)):
        for first in range(0, count, stride):
            size = min(stride, count - first)
            remaining = count - first - size
            runs.append(_QueryRun(sequence, size, min(max(length - remaining, end - 1), end + size - 1)))
    return runs


def _attend(
    q: Tensor, k: Tensor, v: Tensor, cfg: Config, scale: float, block_table: Tensor, runs: list[_QueryRun]
) -> Any:
    """Returns `(out, candidates, scores)` for the packed queries."""
    sequences = [run.sequence for run in runs]
    if sequences != list(range(block_table.shape[0])):
        block_table = block_table.index_select(0, _copy_to_device(sequences, q))
    lengths = [run.length for run in runs]
    offsets = [0, *itertools.accumulate(run.query_count for run in runs)]
    return compressed_attention(
        q,
        k,
        v,
        cfg,
        seqlens=_copy_to_device(lengths, q),
        scale=scale,
        cu_seqlens_q=_copy_to_device(offsets, q),
        block_table=block_table,
        return_scores=True,
        max_seqlen=max(lengths, default=0),
    )


def _sort_in_cann_order(candidates: Tensor, scores: Tensor, row_blocks: list[int], count: int) -> Tensor:
    """Reorders the ascending `candidates` as CANN does: forced blocks, then by descending score, stably."""
    forced_blocks = [(0, blocks - 2, blocks - 1) for blocks in row_blocks]
    forced = _copy_to_device(forced_blocks, candidates, candidates.dtype).view(-1, 1, _FORCED_BLOCK_COUNT)
    is_excluded = (candidates <= 0) | (candidates >= forced[..., 1:2])
    candidate_scores = scores.gather(-1, candidates.clamp(min=0).long()).masked_fill_(is_excluded, -torch.inf)
    sorted_candidates = candidates.gather(-1, candidate_scores.argsort(dim=-1, descending=True, stable=True))
    lists = torch.cat((forced.expand(-1, candidates.shape[1], -1), sorted_candidates), dim=-1)
    return lists[..., :count].contiguous()


def _find_used_rows(query: Tensor, query_counts: list[int]) -> Tensor | None:
    """Returns the indices of the non-padding rows of a flattened BSND tensor, or `None` if all are used."""
    rows = query.shape[1]
    if all(count == rows for count in query_counts):
        return None
    return _copy_to_device(
        [b * rows + row for b, count in enumerate(query_counts) for row in range(count)], query
    )


def _unpack_to_dense(packed: Tensor, query: Tensor, used_rows: Tensor | None, padding: int) -> Tensor:
    batch, rows = query.shape[:2]
    if used_rows is not None:
        packed = packed.new_full((batch * rows, *packed.shape[1:]), padding).index_copy_(0, used_rows, packed)
    return packed.reshape(batch, rows, *packed.shape[1:])


def _copy_to_device(values: Sequence[Any], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns `values` as a tensor on the device of `like`, without synchronizing."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=True)
