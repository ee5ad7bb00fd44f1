"""Registers the extension's kernels as `torch.library` operators."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler

from treadle import _core
from treadle._autograd import reject_second_derivative
from treadle._tensors import PLAIN_TYPES, raise_if_out_of_memory, require_storage, require_tensor

_LIBRARY = torch.library.Library("treadle", "DEF")
_SCALAR_TYPES: dict[str, Any] = {
    "float": Real,
    "int": Integral,
    "SymInt": Integral | torch.SymInt,
    "ScalarType": torch.dtype,
}
_MIN_HUGE_PAGE_BYTES = 4 << 20  # bytes

Gradients = Sequence[Tensor | list[Tensor] | None]


class Operator:
    """A `torch.library` operator around a kernel of the extension.

    Args:
        schema: The operator schema, with its tensor arguments first.
        kernel: Called as `kernel(*outputs, *args)`.
        allocate: Returns the uninitialized outputs for `args`, and is also the fake implementation. Without
            it, the kernel writes to the arguments that the schema marks as mutable.
        get_caller_name: Maps `args` to the public function's name for error messages, if that differs from
            the operator's.
    """

    def __init__(
        self,
        schema: str,
        kernel: Callable[..., None],
        allocate: Callable[..., Any] | None = None,
        *,
        get_caller_name: Callable[[Sequence[Any]], str] | None = None,
    ) -> None:
        self._name = _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self._get_caller_name = get_caller_name or (lambda _: self._name)
        self._kernel = kernel
        self._allocate = allocate
        self._overload = getattr(torch.ops.treadle, self._name).default
        arguments = self._overload._schema.arguments
        self._argument_names = [argument.name for argument in arguments]
        self._tensor_count = sum("Tensor" in str(argument.type) for argument in arguments)
        self._list_indices = [
            i for i, argument in enumerate(arguments) if str(argument.type) == "List[Tensor]"
        ]
        self._required_indices = [i for i, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
        self._mutated_indices = [i for i, argument in enumerate(arguments) if argument.is_write]
        _LIBRARY.impl(self._name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, self._run_fake, lib=_LIBRARY)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._overload(*args)
        try:
            if self.can_bypass_dispatcher(args):
                return self.run(*args)
            if forward_ad._current_level >= 0:
                self._reject_tangents(args)
            return self._overload(*args)
        except (TypeError, RuntimeError, AttributeError):
            self.check_types(args)
            raise

    def can_bypass_dispatcher(self, args: Sequence[Any]) -> bool:
        """Whether a call is eager, needs no gradient and has plain tensors only.

        Such a call goes straight to the kernel, because dispatch costs more than a small decoding step.
        """
        if torch.compiler.is_compiling() or is_dispatch_intercepted():
            return False
        is_grad_enabled = torch.is_grad_enabled()
        for tensor in args[: self._tensor_count]:
            if tensor is not None and (
                type(tensor) not in PLAIN_TYPES
                or (is_grad_enabled and tensor.requires_grad)
                or tensor.is_meta
                or tensor.is_neg()
            ):
                return False
        return True

    def run(self, *args: Any) -> Any:
        apply_thread_count()
        if self._allocate is None:
            self._kernel(*args)
            mutated = [args[index] for index in self._mutated_indices if args[index] is not None]
            torch.autograd.graph.increment_version(mutated)
            return None
        try:
            result = self._allocate(*args)
        except RuntimeError as error:
            raise_if_out_of_memory(self._get_caller_name(args), error)
            raise
        outputs = result if isinstance(result, tuple) else (result,)
        for output in outputs:
            if isinstance(output, Tensor):
                advise_huge_pages(output)
        self._kernel(*outputs, *args)
        return result

    def register_backward(
        self,
        backward: Callable[..., Gradients],
        select_saved: Callable[[Sequence[Any], Any], Sequence[Any]] = lambda args, _: args,
        *,
        allows_none_gradients: bool = False,
    ) -> None:
        """Registers the autograd formula.

        `backward(needs_input_grad, output_gradients, *select_saved(args, result))` returns the gradients of
        the leading arguments. With `allows_none_gradients`, an unused output's gradient is `None` instead of
        a tensor of zeros.
        """

        def save_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.set_materialize_grads(not allows_none_gradients)
            saved = select_saved(inputs, output)
            ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
            ctx.non_tensors = [None if isinstance(value, Tensor) else value for value in saved]

        def run_backward(ctx: Any, *output_gradients: Tensor) -> tuple[Any, ...]:
            tensors = ctx.saved_tensors
            saved = [
                non_tensor if tensor is None else tensor
                for tensor, non_tensor in zip(tensors, ctx.non_tensors, strict=True)
            ]
            try:
                with torch.no_grad():
                    gradients = list(backward(ctx.needs_input_grad, output_gradients, *saved))
            except RuntimeError:
                for tensor in tensors:
                    require_storage(self._name, **{"a tensor saved for the backward pass": tensor})
                raise
            if torch.is_grad_enabled():
                gradients = reject_second_derivative(self._name, gradients, (*output_gradients, *tensors))
            return (*gradients, *[None] * (len(self._argument_names) - len(gradients)))

        torch.library.register_autograd(
            self._overload, run_backward, setup_context=save_context, lib=_LIBRARY
        )

    def _run_fake(self, *args: Any) -> Any:
        """The fake and meta implementation. Rejects mixed devices: one meta argument dispatches here."""
        tensors = list(self._iterate_tensors(args))
        for name, tensor in tensors[1:]:
            if tensor.device != tensors[0][1].device:
                raise ValueError(
                    f"{self._get_caller_name(args)}: {name} is on {tensor.device}, "
                    f"but {tensors[0][0]} is on {tensors[0][1].device}"
                )
        return self._allocate(*args) if self._allocate else None

    def _iterate_tensors(self, args: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
        for index, name in enumerate(self._argument_names[: self._tensor_count]):
            for value in args[index] if index in self._list_indices else [args[index]]:
                if value is not None or index in self._required_indices:
                    yield name, value

    def check_types(self, args: Sequence[Any]) -> None:
        """Raises a `TypeError` that names the first of `args` with a wrong type, if there is one.

        It runs only after a failed call, because the errors of nanobind and the dispatcher are unclear.
        """
        for name, value in self._iterate_tensors(args):
            require_tensor(self._get_caller_name(args), name, value)
        for argument, value in zip(self._overload._schema.arguments, args, strict=False):
            type_name = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
            is_omitted = value is None and type_name != str(argument.real_type)
            if not is_omitted and not isinstance(value, _SCALAR_TYPES.get(type_name, object)):
                raise TypeError(
                    f"{self._get_caller_name(args)}: {argument.name} must be of type {type_name}, "
                    f"but is {value!r}"
                ) from None

    def _reject_tangents(self, args: Sequence[Any]) -> None:
        for name, value in self._iterate_tensors(args):
            if forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"{self._get_caller_name(args)}: {name} has a tangent, "
                    "but forward-mode AD is not supported"
                )


def is_dispatch_intercepted() -> bool:
    """Whether a dispatch mode, functorch transform, tracer, profiler or forward-mode AD is active."""
    return (
        _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _get_tracing_state() is not None
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


# Call before a kernel: PyTorch applies `torch.set_num_threads` to each thread's OpenMP state lazily.
apply_thread_count = torch.get_num_threads


def advise_huge_pages(output: Tensor) -> None:
    """Requests huge pages for a large new `output`, whose page faults can cost more than the kernel."""
    if output.nbytes >= _MIN_HUGE_PAGE_BYTES:
        _core.prefer_huge_pages(output)
