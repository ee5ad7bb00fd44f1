"""The arguments that all attention operators share, and the operator schema derived from them."""

from typing import NamedTuple, get_type_hints

from torch import SymInt, Tensor

from treadle import _core


class AttentionArguments(NamedTuple):
    """The inputs and options of one attention call, in the order of the operator schema.

    To add an option, add a field here, a member to `AttentionOptions` in include/treadle/attention.h, and
    an entry at the same index to `visit_fields` in python/binding/attention_arguments.h. Differentiable
    tensors come first, then the other tensors, then the scalars.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_mask: Tensor | None = None
    key_range: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    block_table: Tensor | None = None
    block_indices: Tensor | None = None  # selects sparse attention
    seed: Tensor | None = None  # int64 scalar: the dropout seed
    k_scales: Tensor | None = None  # `k` and `v` are the elements of a quantized cache
    v_scales: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    window_left: int | SymInt | None = None
    window_right: int | SymInt | None = None
    query_offset: int | SymInt = 0  # added to each query's position, when `k` is one chunk of a sequence
    softcap: float | None = None
    dropout_p: float = 0.0
    block_size: int = 0


_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | SymInt: "SymInt",
    int | SymInt | None: "SymInt?",
    float: "float",
    float | None: "float?",
}
ARGUMENT_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[annotation]} {name}" for name, annotation in get_type_hints(AttentionArguments).items()
)

if list(AttentionArguments._fields) != _core.get_attention_argument_names():
    raise ImportError(
        f"treadle: AttentionArguments has the fields {list(AttentionArguments._fields)}, "
        f"but the extension was built for {_core.get_attention_argument_names()}"
    )
