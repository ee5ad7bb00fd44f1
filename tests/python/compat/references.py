"""Reference implementations written from the upstream libraries' documentation, independent of Treadle."""

import itertools
import math

import torch


def make_int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_cu_seqlens(lengths):
    return make_int32(0, *itertools.accumulate(lengths))


def attend_sequence(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, sinks=None):
    """Returns `(out, lse)` of one `(seq, heads, dim)` sequence under FlashAttention's conventions.

    Masks align bottom-right, -1 leaves a side of `window` unbounded, and a fully masked row has an lse of
    +inf.
    """
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    key_offsets = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * key_offsets.abs()).to(q.dtype)
    left, right = (math.inf if side == -1 else side for side in window)
    is_masked = (key_offsets < -left) | (key_offsets > (0 if causal else right))
    is_empty = is_masked.all(-1) & (sinks is None)
    # The sink is an extra softmax column. Without `sinks` it takes all the probability of fully masked rows,
    # whose output is then zero, and none of the other rows'.
    sink_scores = torch.where(is_empty, 0.0, -math.inf) if sinks is None else sinks[:, None]
    sink_scores = sink_scores.to(q.dtype).expand(scores.shape[:2]).unsqueeze(-1)
    scores = torch.cat((scores.masked_fill(is_masked, -math.inf), sink_scores), dim=-1)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., :-1], v)
    return out, scores.logsumexp(-1).masked_fill(is_empty, math.inf)


def attend_sequences(qs, ks, vs, slopes=None, **options):
    """Returns the outputs and the lses of each sequence. `slopes` is `(heads,)` or `(batch, heads)`."""
    slopes_per_sequence = slopes if slopes is not None and slopes.ndim == 2 else [slopes] * len(qs)
    sequences = zip(qs, ks, vs, slopes_per_sequence, strict=True)
    return zip(
        *(
            attend_sequence(q, k, v, slopes=sequence_slopes, **options)
            for q, k, v, sequence_slopes in sequences
        ),
        strict=True,
    )


def attend_dense(qs, ks, vs, **options):
    outs, lses = attend_sequences(qs, ks, vs, **options)
    return torch.stack(outs), torch.stack(lses)


def attend_packed(q, k, v, q_lengths, k_lengths, **options):
    outs, lses = attend_sequences(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), **options)
    return torch.cat(outs), torch.cat(lses, dim=1)


def rotate_pairs(x, cos, sin, positions, interleaved):
    """Applies the rotary embedding to `x`, of shape `(..., seq, heads, dim)`, as a complex multiplication."""
    half = cos.shape[1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    rotation = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    rotated = torch.complex(x[..., first].double(), x[..., second].double()) * rotation
    out = x.clone()
    out[..., first], out[..., second] = rotated.real.to(x.dtype), rotated.imag.to(x.dtype)
    return out


def paginate(page_size, *sequence_lists, spare_pages=2):
    """Scatters each of `sequence_lists` into a page pool whose unused slots are NaN.

    Returns `(*pools, block_table)`. The lists must have the same sequence lengths.
    """
    lengths = [len(sequence) for sequence in sequence_lists[0]]
    pages_per_sequence = math.ceil(max(lengths) / page_size)
    page_count = len(lengths) * pages_per_sequence + spare_pages
    table = torch.randperm(page_count, dtype=torch.int32)[: len(lengths) * pages_per_sequence].view(
        -1, pages_per_sequence
    )
    pools = []
    for sequences in sequence_lists:
        pool = sequences[0].new_full((page_count, page_size, *sequences[0].shape[1:]), math.nan)
        for page_indices, sequence in zip(table, sequences, strict=True):
            positions = torch.arange(len(sequence))
            pool[page_indices[positions // page_size], positions % page_size] = sequence
        pools.append(pool)
    return *pools, table
