"""NSA's compressed decode step composed of PyTorch operators, for one KV head and one query per sequence."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.nsa import Config


class ComposedStep:
    """Gathers the pages, attends, scores the selection blocks (alignment "overlap") and takes the top k."""

    def __init__(self, cfg: Config, entries: int, tokens: int, *, per_head: bool, dtype: torch.dtype) -> None:
        self.cfg, self.entries, self.per_head, self.dtype = cfg, entries, per_head, dtype
        self.blocks = -(-tokens // cfg.select_block)
        self.coefficients = self._apply_band(torch.eye(entries)[None])[0].T.contiguous()
        self.forced = torch.zeros(self.blocks)
        self.forced[: cfg.first_blocks] = self.forced[self.blocks - cfg.local_blocks :] = math.inf

    def _apply_band(self, probabilities: Tensor) -> Tensor:
        """Maps (batch, entries, heads) to (batch, blocks, heads), with one multiply-add per diagonal."""
        stride = self.cfg.select_block // self.cfg.compress_stride
        overlap = self.cfg.compress_block // self.cfg.compress_stride
        padded = F.pad(probabilities, (0, 0, overlap - 1, stride * self.blocks - self.entries))
        scores = probabilities.new_zeros(len(padded), self.blocks, padded.shape[-1])
        for diagonal in range(stride + overlap - 1):
            weight = min(diagonal + 1, stride + overlap - 1 - diagonal, stride, overlap)
            scores.add_(padded[:, diagonal::stride][:, : self.blocks], alpha=weight)
        return scores

    def _compute_scores(self, probabilities: Tensor) -> Tensor:
        if self.per_head:
            return self._apply_band(probabilities.mT.contiguous()).sum(-1)
        return probabilities.sum(1) @ self.coefficients

    def _gather_pages(self, pool: Tensor, table: Tensor) -> Tensor:
        pages = pool.index_select(0, table.flatten())
        return pages.view(len(table), -1, pool.shape[-1])[:, : self.entries].to(self.dtype)

    def __call__(self, q: Tensor, k_pool: Tensor, v_pool: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        logits = q[:, 0].to(self.dtype) @ self._gather_pages(k_pool, table).mT
        probabilities = (logits.float() * q.shape[-1] ** -0.5).softmax(-1)
        out = probabilities.to(self.dtype) @ self._gather_pages(v_pool, table)
        selected = (self._compute_scores(probabilities) + self.forced).topk(self.cfg.select_count).indices
        return out.to(q.dtype)[:, None], selected.sort().values[:, None, None]
