"""Reads the tensors of a safetensors checkpoint into buffers, with bounded temporary memory."""

import math
from collections.abc import Sequence
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

_CHUNK_BYTES = 8 << 20


class CheckpointFiles:
    """The open files of a checkpoint. `paths` maps each tensor's key to its file."""

    def __init__(self, paths: Sequence[str] | None) -> None:
        if not paths or not all(path.endswith(".safetensors") for path in paths):
            raise ValueError(
                f"treadle.transformers: a quantized checkpoint must be safetensors files, but is {paths}"
            )
        self._readers = {path: _open_file(path, "pread") for path in paths}
        self.paths = {key: path for path, reader in self._readers.items() for key in reader.offset_keys()}

    def get_header(self, key: str) -> tuple[str, tuple[int, ...]]:
        """Returns the safetensors dtype and the shape of the tensor `key`."""
        tensor = self._readers[self.paths[key]].get_slice(key)
        return tensor.get_dtype(), tuple(tensor.get_shape())

    def get_slices(self, use_mmap: bool) -> dict[str, Any]:
        """Returns every tensor unread, as transformers' loader takes them."""
        readers = {path: _open_file(path, "mmap") for path in self._readers} if use_mmap else self._readers
        return {key: readers[path].get_slice(key) for key, path in self.paths.items()}

    def read_tensor(self, key: str, out: Tensor, use_mmap: bool) -> None:
        """Copies the tensor `key` to `out`, which has its dtype and shape.

        The pages of a mapping count as resident until it is closed, and the pread backend reads a whole
        tensor for any slice. So a large tensor is mapped one chunk at a time.
        """
        path = self.paths[key]
        if out.nbytes <= _CHUNK_BYTES or not use_mmap:
            out.copy_(self._readers[path].get_tensor(key))
            return
        step = math.ceil(len(out) * _CHUNK_BYTES / out.nbytes)
        for start in range(0, len(out), step):
            end = min(start + step, len(out))
            with _open_file(path, "mmap") as reader:
                out[start:end].copy_(reader.get_slice(key)[start:end])


def _open_file(path: str, backend: str) -> Any:
    try:
        return safe_open(path, framework="pt", backend=backend)
    except SafetensorError as error:
        raise ValueError(f"treadle.transformers: {path} is truncated or corrupt: {error}") from error
