"""Selects the backend under test, so that tests written with CPU tensors also run on the CUDA kernels.

With `--backend=cuda` or `emulator`, each native kernel is wrapped: its tensor arguments are copied to the
backend's device, and copied back after the call. Everything above the kernels, the references included, runs
on the CPU. Only the `test_on_device.py` modules pass CUDA tensors to the public functions.
"""

import re
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import treadle
from treadle import _core
from treadle._library import Operator

DEVICES = {"cpu": None, "cuda": "cuda", "emulator": "cpu"}
CUDA_MAX_HEAD_DIM = 576

_WITHOUT_CUDA_KERNEL = {"rotary_tables", "alibi_slopes", "prefer_huge_pages", "measure_read_bandwidth"}
# Larger storages are memory-mapped sparse files that test 64-bit offsets, so only their views are copied.
_MIN_SPARSE_STORAGE_BYTES = 1 << 31

name = "cpu"
needs_gpu = pytest.mark.skipif("config.getoption('backend') != 'cuda'", reason="needs --backend=cuda")


def list_isas():
    """Returns the ISAs that this CPU supports, or the backend's name alone if the backend is not `cpu`."""
    return treadle.cpu_paths() if name == "cpu" else [name]


def select_isa(isa):
    if name == "cpu":
        treadle.set_cpu_path(isa)


def iterate_isas():
    for isa in list_isas():
        select_isa(isa)
        yield isa


class DeviceCopy:
    """Copies the CPU tensors of the pytree `tree` to `device`, storage by storage.

    The copies in `self.tree` keep their strides, storage offsets, aliasing and neighbouring bytes, so that an
    out-of-bounds access has the same effect as on the CPU.
    """

    def __init__(self, tree, device):
        self._views = {}
        for x in tree_leaves(tree):
            if self._is_copyable(x):
                self._views.setdefault(x.untyped_storage()._cdata, []).append(x)
        self._storages = {key: _allocate_storage(views, device) for key, views in self._views.items()}
        for original, copy in self._iterate_copy_pairs():
            copy.copy_(original)
        self.tree = tree_map_only(self._is_copyable, self._make_device_view, tree)

    def copy_back(self):
        for original, copy in self._iterate_copy_pairs():
            original.copy_(copy)

    @staticmethod
    def _is_copyable(x):
        return isinstance(x, torch.Tensor) and x.is_cpu and x.layout == torch.strided

    def _make_device_view(self, x):
        return _make_view(self._storages[x.untyped_storage()._cdata], x)

    def _iterate_copy_pairs(self):
        for key, views in self._views.items():
            original, copy = views[0].untyped_storage(), self._storages[key]
            if original.nbytes() < _MIN_SPARSE_STORAGE_BYTES:
                yield original, copy
            else:
                yield from ((_make_view(original, x), _make_view(copy, x)) for x in views)


def _make_view(storage, like):
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


def _allocate_storage(views, device):
    storage = views[0].untyped_storage()
    if storage.nbytes() < _MIN_SPARSE_STORAGE_BYTES:
        return torch.UntypedStorage(storage.nbytes(), device=device)
    if device == "cpu":
        return storage
    try:
        return torch.UntypedStorage(max(map(_compute_extent_bytes, views)), device=device)
    except torch.OutOfMemoryError:
        pytest.skip("the device has too little memory")


def _compute_extent_bytes(x):
    last_offset = x.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
    )
    return (last_offset + 1) * x.element_size()


def _wrap_with_device_copy(kernel, max_elements):
    def run_on_device(*args):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if any(x.is_cuda for x in tensors):
            return kernel(*args)
        if max_elements and sum(x.numel() for x in tensors) > max_elements:
            pytest.skip("the call's tensors exceed --max-elements")
        if name == "cuda":
            # An invalid index would trigger a device-side assertion and invalidate the CUDA context, so the
            # CPU kernel validates a copy of the arguments first.
            kernel(*DeviceCopy(args, "cpu").tree)
        device_copy = DeviceCopy(args, DEVICES[name])
        try:
            return kernel(*device_copy.tree)
        except ValueError as error:
            head_dim_match = re.search(r"on CUDA, the head dimension .* is (\d+)", str(error))
            if head_dim_match and int(head_dim_match[1]) > CUDA_MAX_HEAD_DIM:
                pytest.skip(f"the head dimension exceeds the CUDA limit of {CUDA_MAX_HEAD_DIM}")
            if name == "emulator" and "bytes of shared memory" in str(error):
                pytest.skip("the emulated GPU has too little shared memory")
            raise
        finally:
            device_copy.copy_back()

    return run_on_device


def _require_cuda_kernels(device):
    """Raises unless `device` dispatches to the CUDA kernels, which alone reject an oversized head_dim."""
    oversized = torch.zeros(1, 1, 1, CUDA_MAX_HEAD_DIM + 1, device=device)
    try:
        treadle.attention(oversized, oversized, oversized)
    except ValueError as error:
        if "on CUDA, the head dimension" in str(error):
            return
    raise pytest.UsageError(f"--backend={name}: the package in {treadle.__path__[0]} is not built for it")


def select_backend(backend_name, max_elements):
    """Dispatches every later kernel call to `backend_name`, a key of `DEVICES`.

    On a backend other than `cpu`, a call whose tensors total more than `max_elements` elements skips its
    test.
    """
    global name
    name = backend_name
    if name == "cpu":
        return
    _require_cuda_kernels(DEVICES[name])
    replacements = {
        kernel: _wrap_with_device_copy(kernel, max_elements)
        for kernel_name, kernel in vars(_core).items()
        if "torch.Tensor" in (kernel.__doc__ or "") and kernel_name not in _WITHOUT_CUDA_KERNEL
    }
    for kernel, replacement in replacements.items():
        setattr(_core, kernel.__name__, replacement)
    modules = [module for module_name, module in sys.modules.items() if module_name.startswith("treadle.")]
    for operator in (x for module in modules for x in vars(module).values() if isinstance(x, Operator)):
        operator._kernel = replacements.get(operator._kernel, operator._kernel)
