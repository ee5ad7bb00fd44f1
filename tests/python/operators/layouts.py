"""Stores a batch of sequences in each layout that the operators accept, and builds calls from it.

Unused storage holds NaN and unused block-table entries are out of range, so every test that uses these
layouts also checks that neither is read.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from operators.harness import Call, make_int32, randn

INVALID_PAGE_INDICES = (-7, 10**6)


@dataclass(frozen=True)
class Layout:
    order: str = "BSND"  # or "BNSD" or "TND"
    page_size: int | None = None
    padding: int = 0  # unused tokens after each sequence
    fill_value: float = math.nan

    def __str__(self):
        paging = f"-pages{self.page_size}" if self.page_size else ""
        return self.order + paging + ("-padded" if self.padding else "")

    @property
    def is_packed(self):
        return self.order == "TND"

    def make_cu_seqlens(self, sequences):
        return make_int32([0, *accumulate(len(x) + self.padding for x in sequences)])

    def store(self, sequences, fill_value=None):
        """Builds a dense or packed tensor from `sequences`, a list of `(length, ...)` tensors."""
        fill_value = self.fill_value if fill_value is None else fill_value
        if self.is_packed:
            return torch.cat([_pad(x, len(x) + self.padding, fill_value) for x in sequences])
        capacity = max(map(len, sequences)) + self.padding
        return self._apply_axis_order(torch.stack([_pad(x, capacity, fill_value) for x in sequences]))

    def store_keys(self, sequences):
        """Like `store`, but returns a page pool if `page_size` is set."""
        if not self.page_size:
            return self.store(sequences)
        table = self.make_block_table(sequences)
        pool = sequences[0].new_full(
            (table.numel(), self.page_size, *sequences[0].shape[1:]), self.fill_value
        )
        for pages, x in zip(table, sequences, strict=True):
            positions = torch.arange(len(x))
            pool[pages[positions // self.page_size].long(), positions % self.page_size] = x
        return self._apply_axis_order(pool)

    def make_block_table(self, sequences):
        """Returns a shuffled block table that depends only on the lengths of `sequences`."""
        page_counts = [math.ceil(len(x) / self.page_size) for x in sequences]
        shape = (len(sequences), max(page_counts) + self.padding)
        table = torch.randperm(math.prod(shape), generator=torch.Generator().manual_seed(2)).view(shape).int()
        for b, count in enumerate(page_counts):
            table[b, count:] = INVALID_PAGE_INDICES[b % 2]
        return table

    def load(self, stored, sequences):
        """Splits `stored`, which is laid out like `store(sequences)`, into one tensor per sequence."""
        if self.is_packed:
            starts = self.make_cu_seqlens(sequences).tolist()
            return [stored[starts[b] : starts[b] + len(x)] for b, x in enumerate(sequences)]
        return [stored[b, : len(x)] for b, x in enumerate(sequences)]

    def make_arguments(self, qs, ks, vs):
        """Returns `q`, `k` and `v` in this layout, with only the length arguments that it requires."""
        arguments = {"q": self.store(qs), "k": self.store_keys(ks), "v": self.store_keys(vs)}
        arguments |= self._make_length_arguments("q", qs)
        if self.page_size:
            return arguments | {"block_table": self.make_block_table(ks), "seqused_k": make_lengths(ks)}
        return arguments | self._make_length_arguments("k", ks)

    def _make_length_arguments(self, suffix, sequences):
        arguments = {f"cu_seqlens_{suffix}": self.make_cu_seqlens(sequences)} if self.is_packed else {}
        is_ragged = not self.is_packed and len(set(map(len, sequences))) > 1
        if self.padding or is_ragged:
            arguments[f"seqused_{suffix}"] = make_lengths(sequences)
        return arguments

    def _apply_axis_order(self, x):
        return x.transpose(1, 2).contiguous().transpose(1, 2) if self.order == "BNSD" and x.ndim == 4 else x


DENSE, PACKED, PAGED = Layout(), Layout("TND"), Layout(page_size=16)


def _pad(x, length, fill_value):
    return torch.cat([x, x.new_full((length - len(x), *x.shape[1:]), fill_value)])


def make_lengths(sequences):
    return make_int32([len(x) for x in sequences])


def make_random_sequences(lengths, heads, dim, dtype=torch.float32):
    return [randn(length, heads, dim, dtype=dtype) for length in lengths]


def make_random_qkv(lengths, heads=(4, 2), dims=(32, 32), dtype=torch.float32):
    """Returns lists `(qs, ks, vs)` of `(length, heads, dim)` tensors.

    `lengths` holds `(query_count, key_count)` per sequence, `heads` is `(query heads, KV heads)`, and `dims`
    is `(head_dim, value_dim)`.
    """
    query_lengths, key_lengths = zip(*lengths, strict=True)
    return (
        make_random_sequences(query_lengths, heads[0], dims[0], dtype),
        make_random_sequences(key_lengths, heads[1], dims[0], dtype),
        make_random_sequences(key_lengths, heads[1], dims[1], dtype),
    )


def make_attention_call(lengths, heads=(4, 2), dims=(32, 32), dtype=torch.float32, layout=DENSE, **options):
    arguments = layout.make_arguments(*make_random_qkv(lengths, heads, dims, dtype))
    return Call("attention", **arguments, **{"return_lse": True} | options)


def make_random_block_lists(lengths, list_heads, count, block_size):
    """Returns `(query_count, list_heads, count)` block indices per sequence.

    They are unsorted, and include duplicates, -1 padding and blocks past the last key.
    """
    return [
        torch.randint(-1, key_count // block_size + 2, (query_count, list_heads, count), dtype=torch.int32)
        for query_count, key_count in lengths
    ]


def make_sparse_call(lengths, block_size, *, list_heads=2, count=5, layout=DENSE, **options):
    block_indices = layout.store(
        make_random_block_lists(lengths, list_heads, count, block_size), fill_value=-1
    )
    dense = make_attention_call(lengths, layout=layout, **options)
    return Call("sparse_attention", **dense.arguments, block_indices=block_indices, block_size=block_size)


def count_entries(length, cfg):
    return len(range(cfg.compress_block, length + 1, cfg.compress_stride))


def make_random_compressed_qkv(lengths, cfg, heads=(4, 2), dims=(32, 32), dtype=torch.float32):
    """Like `make_random_qkv` for `(query_count, token_count)` pairs, with one key per compressed entry."""
    return make_random_qkv(
        [(query_count, count_entries(token_count, cfg)) for query_count, token_count in lengths],
        heads,
        dims,
        dtype,
    )


def make_compressed_call(qkv, token_counts, cfg, layout=DENSE, **options):
    """A dense `layout` requires the same query count in every sequence."""
    qs, ks, vs = qkv
    arguments = {"q": layout.store(qs), "k_cmp": layout.store_keys(ks), "v_cmp": layout.store_keys(vs)}
    if layout.is_packed:
        arguments["cu_seqlens_q"] = layout.make_cu_seqlens(qs)
    if layout.page_size:
        arguments["block_table"] = layout.make_block_table(ks)
    elif layout.is_packed:
        arguments["cu_seqlens_k"] = layout.make_cu_seqlens(ks)
    return Call("nsa.compressed_attention", **arguments, cfg=cfg, seqlens=make_int32(token_counts), **options)


def make_random_compressed_call(lengths, cfg, heads=(4, 2), dims=(32, 32), dtype=torch.float32, **options):
    qkv = make_random_compressed_qkv(lengths, cfg, heads, dims, dtype)
    return make_compressed_call(qkv, [token_count for _, token_count in lengths], cfg, **options)


def make_nsa_call(lengths, cfg, heads=(4, 2), dims=(32, 32), dtype=torch.float32, layout=DENSE, **options):
    """`lengths` holds `(query_count, token_count)` per sequence. Packed keys require the two to be equal."""
    qs, *compressed = make_random_compressed_qkv(lengths, cfg, heads, dims, dtype)
    pairs = {
        "compressed": compressed,
        "selected": make_random_qkv(lengths, heads, dims, dtype)[1:],
        "local": make_random_qkv(lengths, heads, dims, dtype)[1:],
    }
    arguments = {name: tuple(map(layout.store_keys, pair)) for name, pair in pairs.items()}
    arguments["gates"] = layout.store([torch.rand(len(q), heads[0], 3).to(dtype) for q in qs])
    if layout.is_packed:
        arguments["cu_seqlens"] = layout.make_cu_seqlens(qs)
    if layout.page_size:
        arguments["block_tables"] = tuple(layout.make_block_table(pair[0]) for pair in pairs.values())
    if layout.page_size or any(query_count != token_count for query_count, token_count in lengths):
        arguments["seqlens"] = make_int32([token_count for _, token_count in lengths])
    return Call("nsa.attention", q=layout.store(qs), **arguments, cfg=cfg, return_indices=True, **options)
