"""Shared by the compatibility layers: error translation and FlashAttention's conventions."""

import functools
import math
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

from treadle._tensors import raise_if_out_of_memory

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class ArgumentError(ValueError, TypeError, RuntimeError):
    """An invalid argument. Treadle raises the first two base classes, and the original APIs the third."""


def translate_errors(
    **argument_names: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Returns a decorator that re-raises argument errors as `ArgumentError`, in the function's own terms.

    `argument_names` maps each argument name of the underlying operators to the decorated function's.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except (ValueError, TypeError) as error:
                error_message = re.sub(r"^[\w.()]+: ", "", str(error))
                error_message = re.sub(
                    r"\w+", lambda match: argument_names.get(match[0], match[0]), error_message
                )
                raise ArgumentError(f"{function.__name__}: {error_message}") from error
            except RuntimeError as error:
                raise_if_out_of_memory(function.__name__, error)
                if "out of bounds for storage of size" in str(error):  # PyTorch could not make a view
                    message = f"{function.__name__}: a tensor has elements but no data: {error}"
                    raise ArgumentError(message) from None
                raise

        return wrapper

    return decorate


def convert_flash_window(left: int | None, right: int | None) -> tuple[int | None, int | None]:
    """Converts a window whose unbounded sides are negative or `None` to one that uses only `None`."""
    return None if left is None or left < 0 else left, None if right is None or right < 0 else right


def convert_to_flash_lse(lse: Tensor) -> Tensor:
    """Maps -inf, the lse of a fully masked row, to +inf. Other values, including NaN, are unchanged."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)
