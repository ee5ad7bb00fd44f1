"""Helpers for CUDA tensors under `FakeTensorMode`, which have no storage and need no GPU.

Reading a value, using a data-dependent shape and mixing devices are all errors for such tensors.
"""

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class SyncDetector(TorchDispatchMode):
    """Records the names of the dispatched operators, and fails on a blocking copy between devices."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if operator.namespace != "prim":
            self.operators.add(operator.name())
            devices = {x.device for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)}
            assert len(devices) <= 1 or kwargs.get("non_blocking"), (
                f"{operator} blocks on a copy between {devices}"
            )
            assert operator != torch.ops.aten.lift_fresh.default or result.is_cpu, (
                "a Python list was copied to the device"
            )
        return result


def make_cuda_tensor(*shape, dtype=torch.float32, **options):
    return torch.empty(shape, dtype=dtype, device="cuda", **options)


def run_backward_formulas(result):
    """Calls each Python backward function in the graph of `result`, and returns all their gradients.

    This bypasses the autograd engine, which would request a stream from the CUDA driver.
    """
    nodes, gradients = [result.grad_fn], []
    for node in nodes:
        if isinstance(node, BackwardCFunction):
            with torch.no_grad():
                gradients += tree_leaves(
                    node.apply(*(make_cuda_tensor(*x.shape, dtype=x.dtype) for x in node._input_metadata))
                )
        if node is not None:
            nodes += {next_node for next_node, _ in node.next_functions} - set(nodes)
    return [x for x in gradients if x is not None]
