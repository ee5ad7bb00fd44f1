"""The Native Sparse Attention module and its KV cache."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from treadle._autograd import NonDifferentiable
from treadle._cache import append_kv
from treadle._positions import rotary, rotary_tables
from treadle._tensors import raise_if_out_of_memory, require_rank, require_tensor
from treadle.nsa._compression import append_compressed, compress
from treadle.nsa._config import Config
from treadle.nsa._operators import attention

_NAME = "NativeSparseAttention"
_NO_GRADIENT_MESSAGE = f"{_NAME}: a call with a cache has no gradient; train without one"
_LENGTHS_MESSAGE = f"{_NAME}: cache.lengths may be lowered to 0, but not raised above the tokens written"
_BRANCH_COUNT = 3  # compressed, selected, local: their order in the projections, the gates and the cache


class Cache:
    """The KV cache of one layer for a batch of sequences. Create it with `NativeSparseAttention.new_cache`.

    A cache belongs to the layer that created it, and a copy to the first layer that uses it.

    Attributes:
        lengths: `(batch,)` token counts. Lowering an entry discards that sequence's later tokens.
        max_length: The capacity of each sequence, in tokens.

    Example:
        >>> layer = treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config())
        >>> cache = layer.new_cache(batch=2, max_length=32)
        >>> y = layer(torch.randn(2, 5, 16), cache=cache)
        >>> cache.lengths[1] = 0  # Reuse the second slot.
        >>> cache.lengths
        tensor([5, 0])
    """

    def __init__(
        self, layer: "NativeSparseAttention", batch: int, max_length: int, dtype: torch.dtype
    ) -> None:
        device = layer.k_compression.device

        def allocate_storage(length: int, heads: int) -> Tensor:
            # Head-major, so that one branch's reads do not stride over the other two branches.
            return torch.empty(batch, heads, length, layer.head_dim, dtype=dtype, device=device).transpose(
                1, 2
            )

        entry_count = -(-max_length // layer.cfg.compress_stride)
        self.max_length = max_length
        self.lengths = torch.zeros(batch, dtype=torch.int64, device=device)
        self._written_lengths = torch.zeros_like(self.lengths)  # `lengths` after the last call
        self._owner: Tensor | None = layer._identity
        self.k = allocate_storage(max_length, _BRANCH_COUNT * layer.kv_heads)
        self.v = allocate_storage(max_length, _BRANCH_COUNT * layer.kv_heads)
        self.k_compressed = allocate_storage(entry_count, layer.kv_heads)
        self.v_compressed = allocate_storage(entry_count, layer.kv_heads)
        # With one page per sequence, the same storage supports dense and packed queries.
        self.block_table = torch.arange(batch, device=device).unsqueeze(1)
        self.cos, self.sin = _make_rotary_tables(max_length, layer.head_dim, layer.rotary_base, device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}


class NativeSparseAttention(nn.Module):
    """Causal self-attention that gates a compressed, a selected and a local branch (arXiv 2502.11089).

    The parameters' names, shapes and row orders are a stable checkpoint format, listed in docs/nsa.md.

    Args:
        hidden_size: The last axis of the input and output.
        heads: The number of query heads, a multiple of `kv_heads`.
        kv_heads: The number of KV heads in each branch.
        head_dim: Channels per head, which must be even.
        cfg: The block sizes.
        rotary_base: The `base` of `treadle.rotary_tables`.

    Example:
        >>> layer = treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config())
        >>> layer(torch.randn(1, 40, 16)).shape
        torch.Size([1, 40, 16])
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        cfg: Config,
        *,
        rotary_base: float = 10000.0,
    ) -> None:
        super().__init__()
        _require_positive(hidden_size=hidden_size, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        if heads % kv_heads:
            raise ValueError(f"{_NAME}: heads must be a multiple of kv_heads ({kv_heads}), but is {heads}")
        if head_dim % 2:
            raise ValueError(f"{_NAME}: head_dim must be even, for rotary pairs, but is {head_dim}")
        if not isinstance(cfg, Config):
            raise TypeError(f"{_NAME}: cfg must be a treadle.nsa.Config, but is {type(cfg).__name__}")
        if not rotary_base > 0:
            raise ValueError(f"{_NAME}: rotary_base must be positive, but is {rotary_base}")
        self.hidden_size, self.heads, self.kv_heads, self.head_dim = hidden_size, heads, kv_heads, head_dim
        self.cfg, self.rotary_base = cfg, rotary_base
        # Caches compare this by identity. It is a tensor so that all layers share one compiled graph.
        self._identity = torch.empty(0, device="cpu")

        self.k_compression = nn.Parameter(torch.empty(cfg.compress_block, kv_heads))
        self.v_compression = nn.Parameter(torch.empty(cfg.compress_block, kv_heads))
        self.q_proj = nn.Linear(hidden_size, heads * head_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, _BRANCH_COUNT * kv_heads * head_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, _BRANCH_COUNT * kv_heads * head_dim, bias=False)
        self.gate_proj = nn.Linear(hidden_size, heads * _BRANCH_COUNT)
        self.o_proj = nn.Linear(heads * head_dim, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the compression weights to the mean over a block. The projections are unchanged.

        Example:
            >>> layer = treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config())
            >>> layer.reset_parameters()
            >>> layer.k_compression.sum().item()
            1.0
        """
        for weight in (self.k_compression, self.v_compression):
            nn.init.constant_(weight, 1 / self.cfg.compress_block)

    def extra_repr(self) -> str:
        """Returns the hyperparameters that `repr(layer)` shows.

        Example:
            >>> treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config()).extra_repr()[:19]
            'heads=2, kv_heads=1'
        """
        return f"heads={self.heads}, kv_heads={self.kv_heads}, rotary_base={self.rotary_base}, cfg={self.cfg}"

    def new_cache(self, batch: int, max_length: int) -> Cache:
        """Allocates a cache for decoding with this layer.

        Args:
            batch: The number of sequences.
            max_length: The capacity of each sequence, in tokens.

        Returns:
            An empty `Cache` on the layer's device, in autocast's dtype if enabled and else in the layer's.

        Example:
            >>> layer = treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config())
            >>> layer.new_cache(batch=2, max_length=32).lengths
            tensor([0, 0])
        """
        _require_positive(batch=batch, max_length=max_length)
        device_type, dtype = self.k_compression.device.type, self.k_compression.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        try:
            return Cache(self, batch, max_length, dtype)
        except RuntimeError as error:
            raise_if_out_of_memory(_NAME, error)
            raise

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Applies the layer to `x`.

        Args:
            x: `(B, S, hidden_size)`, or `(T, hidden_size)` with `cu_seqlens`.
            cu_seqlens: `(B + 1,)` offsets of packed sequences.
            cache: The sequences that `x` continues and is appended to. Such a call is not differentiable.
            return_indices: Also returns the selected blocks, int32 `(..., kv_heads, select_count)`.

        Returns:
            `y`, shaped like `x`, or `(y, block_indices)`.

        Example:
            >>> layer = treadle.nsa.NativeSparseAttention(16, 2, 1, 8, treadle.nsa.Config())
            >>> x, cache = torch.randn(1, 40, 16), layer.new_cache(batch=1, max_length=64)
            >>> with torch.no_grad():
            ...     prefill = layer(x[:, :39], cache=cache)
            ...     torch.testing.assert_close(layer(x[:, 39:], cache=cache), layer(x)[:, 39:])
        """
        self._check_input(x, cu_seqlens, cache)
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        gates = self.gate_proj(x).sigmoid().unflatten(-1, (self.heads, _BRANCH_COUNT))
        if cache is None:
            out, indices = self._attend(q, k, v, gates, cu_seqlens)
        else:
            # Computed in the cache's dtype: autocast would otherwise convert the whole cache at every step.
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                new_q, new_k, new_v, new_gates = (t.to(cache.k.dtype) for t in (q, k, v, gates))
                out, indices = self._append_and_attend(new_q, new_k, new_v, new_gates, cu_seqlens, cache)
            out = out.to(q.dtype)
            if torch.is_grad_enabled():
                out = NonDifferentiable.apply(
                    _NO_GRADIENT_MESSAGE, out, q, k, v, gates, self.k_compression, self.v_compression
                )
        y: Tensor = self.o_proj(out.flatten(-2))
        return (y, indices) if return_indices else y

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # Recomputing the tables costs little next to the projections, and `.to(dtype)` would round stored
        # ones.
        cos, sin = _make_rotary_tables(q.shape[-3], self.head_dim, self.rotary_base, q.device)
        q, k = (rotary(t, cos, sin, cu_seqlens=cu_seqlens) for t in (q, k))
        (k_raw, v_raw), selected, local = _split_branches(k, v)
        compressed = (
            self._compress(k_raw, self.k_compression, cu_seqlens),
            self._compress(v_raw, self.v_compression, cu_seqlens),
        )
        out, indices = attention(
            q, compressed, selected, local, gates, self.cfg, cu_seqlens=cu_seqlens, return_indices=True
        )
        return out, indices

    def _compress(self, x: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        result = compress(x, weight, self.cfg, cu_seqlens=cu_seqlens)
        entries: Tensor = result if cu_seqlens is None else result[0]
        return entries

    def _append_and_attend(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, cu_seqlens: Tensor | None, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        new_token_counts = q.shape[1] if cu_seqlens is None else cu_seqlens.diff()
        seqlens = cache.lengths + new_token_counts
        start, table = cache.lengths, cache.block_table
        if start.is_cpu:
            start = _validate_lengths(start, cache._written_lengths, seqlens, cache.max_length)
        else:  # No device synchronization. The kernels' assertions detect a full cache.
            torch._assert_async((start <= cache._written_lengths).all(), _LENGTHS_MESSAGE)
        q, k = (rotary(t, cache.cos, cache.sin, offset=start, cu_seqlens=cu_seqlens) for t in (q, k))
        append_kv(cache.k, cache.v, k, v, start=start, block_table=table, cu_seqlens=cu_seqlens)

        raw, selected, local = _split_branches(cache.k, cache.v)
        compressed = (cache.k_compressed, cache.v_compressed)
        for entries, tokens, weight in zip(
            compressed, raw, (self.k_compression, self.v_compression), strict=True
        ):
            append_compressed(entries, tokens, weight, self.cfg, start=start, seqlens=seqlens)
        out, indices = attention(
            q,
            compressed,
            selected,
            local,
            gates,
            self.cfg,
            cu_seqlens=cu_seqlens,
            seqlens=seqlens,
            block_tables=(table, table, table),
            return_indices=True,
        )
        cache.lengths.copy_(seqlens)
        cache._written_lengths.copy_(seqlens)
        cache._owner = self._identity
        return out, indices

    def _check_input(self, x: Tensor, cu_seqlens: Tensor | None, cache: Cache | None) -> None:
        require_tensor(_NAME, "x", x)
        if cu_seqlens is not None:
            require_rank(_NAME, "cu_seqlens", cu_seqlens, 1)
        rank, axes = (3, "batch, seq") if cu_seqlens is None else (2, "tokens")
        if x.dim() != rank or x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"{_NAME}: x must be ({axes}, {self.hidden_size}) "
                f"{'without' if cu_seqlens is None else 'with'} cu_seqlens, but has shape {tuple(x.shape)}"
            )
        if cache is None:
            return
        if not isinstance(cache, Cache):
            raise TypeError(f"{_NAME}: cache must come from new_cache, but is {type(cache).__name__}")
        batch = x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
        expected = (batch, self.kv_heads, self.head_dim)
        actual = (cache.k_compressed.shape[0], *cache.k_compressed.shape[2:])
        if actual != expected:
            raise ValueError(
                f"{_NAME}: cache must have (batch, kv_heads, head_dim) {expected}, but has {actual}"
            )
        if cache._owner is not None and cache._owner is not self._identity:
            raise ValueError(f"{_NAME}: cache belongs to another layer; call new_cache on each layer")


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, (int, Integral)):
            raise TypeError(f"{_NAME}: {name} must be an int, but is {type(size).__name__}")
        if size < 1:
            raise ValueError(f"{_NAME}: {name} must be at least 1, but is {size}")


def _make_rotary_tables(length: int, dim: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Computes the tables on `device`: copying those of `rotary_tables` would synchronize at every call."""
    if device.type == "cpu":
        return rotary_tables(length, dim, base=base)
    return _compute_rotary_tables_on_device(length, dim, base, device)


def _compute_rotary_tables_on_device(
    length: int, dim: int, base: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    frequencies = base ** (torch.arange(0, dim, 2, dtype=torch.float64, device=device) / -dim)
    angles = torch.outer(torch.arange(length, dtype=torch.float64, device=device), frequencies)
    return angles.cos().float(), angles.sin().float()


def _split_branches(k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(k.chunk(_BRANCH_COUNT, dim=-2), v.chunk(_BRANCH_COUNT, dim=-2), strict=True))


@torch.library.custom_op("treadle::nsa_validate_lengths", mutates_args=())
def _validate_lengths(lengths: Tensor, written_lengths: Tensor, seqlens: Tensor, max_length: int) -> Tensor:
    """Returns a copy of `lengths`. As an operator, the check precedes the writes in compiled graphs too."""
    counts = zip(lengths.tolist(), written_lengths.tolist(), seqlens.tolist(), strict=True)
    for sequence, (length, written, new_length) in enumerate(counts):
        if not 0 <= length <= written:
            raise ValueError(f"{_LENGTHS_MESSAGE}; lengths[{sequence}] is {length}, with {written} written")
        if new_length > max_length:
            raise ValueError(
                f"{_NAME}: cache is full: sequence {sequence} would grow from {length} "
                f"to {new_length} tokens, but max_length is {max_length}"
            )
    return lengths.clone()


_validate_lengths.register_fake(lambda lengths, *_: torch.empty_like(lengths))
