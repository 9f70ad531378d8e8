"""What each ATen op reads and writes: its schema, corrected where the schema does not tell."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tracetui.trace.vocabulary import SlotName, numbered

from ..torch_compat import eager as private

Named = list[tuple[str, Any]]  # an op's arguments, each with its name
Output = tuple[str, torch.Tensor, bool]  # and whether it is scratch memory

T = TypeVar("T")

MOST_OPS = 8192
SEQUENCES = (list, tuple)
_FIRST_OUTPUT = numbered(SlotName.OUTPUT, 0)

# Bookkeeping, and the detach calls that autograd makes only because a mode is active.
# Collectives have records of their own.
_IGNORED_NAMESPACES = frozenset(
    {"profiler", "prim", "c10d", "_c10d_functional", "c10d_functional"}
    | {"_c10d_functional_autograd", "_dtensor"}
)
_IGNORED = frozenset({"detach", "detach_", "record_stream", "is_pinned", "is_same_size"})

# Their results are not ready when they return.
_ASYNCHRONOUS_NAMESPACES = frozenset({"fsdp"})

_ALLOCATORS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
    | {"_efficientzerotensor", "resize_", "resize_as_", "_resize_output_"}
)
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})

# They overwrite `self` without reading it.
_PURE_WRITERS = frozenset(
    {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_"}
    | {"uniform_", "copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
)

# They write, or read, only some elements of `self`. In-place variants are included.
_SCATTERS = frozenset(
    {"index_put", "_index_put_impl", "index_copy", "index_fill", "put", "scatter"}
    | {"masked_fill", "masked_scatter"}
)
_GATHERS = frozenset({"index", "index_select", "gather", "take", "masked_select"})

# Those that may race on some device. The viewer's catalogue says when.
_MAY_RACE = re.compile(
    r"index_(put|add|copy|reduce)|^put_?$|^scatter|unpool|lstsq|^cumsum|histc|bincount|median"
    r"|nll_loss2d_forward|(embedding|attention|convolution|pool|_pad|sampler|upsample|ctc).*backward"
)

# They write `running_mean` and `running_var` without declaring it.
_STATISTICS_WRITERS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
    | {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
)

# Outputs that hold workspace, padding or addresses beside what the backward pass needs.
_SCRATCH_OUTPUTS = {
    "_ctc_loss": {1},
    "mkldnn_rnn_layer": {3},
    "_embedding_bag": {1},  # on CUDA, not written past the last bag
    "_embedding_bag_forward_only": {1},
    "_batch_norm_with_update": {3},
    "_batch_norm_no_update": {3},
    "cudnn_batch_norm": {3},
    "_cudnn_rnn": {3},
    "_cudnn_init_dropout_state": {0},
    "miopen_rnn": {3},
    "_scaled_dot_product_flash_attention": {6, 7, 8},
    "_scaled_dot_product_efficient_attention": {1, 2, 3},
    "_scaled_dot_product_cudnn_attention": {6, 7, 8},
    "_scaled_dot_product_fused_attention_overrideable": {6, 7, 8},
    "_cudnn_attention_forward": {6, 7, 8},
    "_flash_attention_forward": {2, 3, 4},
    "_efficient_attention_forward": {1, 2, 3},
    # With no dropout, `rng_state`. A race in the backward pass would be traced back to it.
    "flash_attn._flash_attn_forward": {3},
    "flash_attn._flash_attn_varlen_forward": {3},
}

# Such memory as an argument, whose writer may not be recorded.
# RReLU fills its noise only in training.
_SCRATCH_ARGUMENTS = {
    "_ctc_loss_backward": {"log_alpha"},
    "mkldnn_rnn_layer_backward": {"workspace"},
    "rrelu_with_noise": {"noise"},
    "rrelu_with_noise_": {"noise"},
    "rrelu_with_noise_backward": {"noise"},
}


@dataclass(frozen=True)
class OpFacts:
    """How to read one op's arguments and results."""

    name: str
    arguments: tuple[str, ...] = ()
    unread: frozenset[str] = frozenset()  # arguments whose bits do not matter
    written: frozenset[str] = frozenset()
    scratch_outputs: frozenset[int] = frozenset()
    is_view: bool = False
    reads_nothing: bool = False  # neither its tensors nor its results may be read
    is_random: bool = False
    allocates: bool = False
    scatters: bool = False
    gathers: bool = False
    heeds_deterministic_mode: bool = False
    is_convolution: bool = False

    @functools.cached_property
    def may_skip_holes(self) -> bool:
        return self.scatters or self.gathers or self.name == "aten.copy_"


def cached_by_op(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache by the op's identity, as its hash is slow."""
    answers: dict[int, tuple[T, object]] = {}

    def cached(op: Any) -> T:
        if (found := answers.get(id(op))) is None:
            if len(answers) >= MOST_OPS:
                answers.clear()
            found = answers[id(op)] = function(op), op
        return found[0]

    return functools.update_wrapper(cached, function)


@cached_by_op
def facts_about(op: Any) -> OpFacts | None:
    """What the op reads and writes. None for an op that is not recorded."""
    schema = private.schema(op)
    if schema is None:  # a higher-order op, such as flex_attention
        return OpFacts(f"higher_order.{op.name()}")
    namespace, _, name = schema.name.partition("::")
    if namespace in _IGNORED_NAMESPACES or (namespace == "aten" and name in _IGNORED):
        return None
    full_name = f"{namespace}.{name}"
    arguments = tuple(argument.name for argument in schema.arguments)
    if namespace != "aten":
        name = ""
    if name == "lift_fresh":  # torch.tensor(...): the data enters here
        return OpFacts(full_name, arguments, unread=frozenset(arguments))

    written = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    undeclared = {"running_mean", "running_var"} if name in _STATISTICS_WRITERS else set()
    scratch = _SCRATCH_ARGUMENTS.get(name, set())
    unread = {argument.name for argument in written if argument.is_out} | scratch
    if name in _PURE_WRITERS or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    reshapes = torch.Tag.inplace_view in op.tags and name not in _ALLOCATORS
    is_view = op.is_view or reshapes or name in _UNDECLARED_VIEWS
    return OpFacts(
        full_name,
        arguments,
        unread=frozenset(unread),
        written=(frozenset(argument.name for argument in written) - scratch) | undeclared,
        scratch_outputs=frozenset(_SCRATCH_OUTPUTS.get(name or full_name, ())),
        is_view=is_view,
        reads_nothing=is_view or name in _ALLOCATORS or namespace in _ASYNCHRONOUS_NAMESPACES,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        allocates=name in _ALLOCATORS,
        scatters=name.removesuffix("_") in _SCATTERS,
        gathers=name in _GATHERS,
        heeds_deterministic_mode=bool(_MAY_RACE.search(name)),
        is_convolution=name.startswith("convolution"),
    )


def outputs_of(facts: OpFacts, arguments: Named, result: Any) -> list[Output]:
    """What the op returned or wrote."""
    results = result if isinstance(result, tuple) else (result,)
    if isinstance(result, torch.Tensor):
        outputs = [(_FIRST_OUTPUT, result, 0 in facts.scratch_outputs)]
    else:
        outputs = [
            (name, tensor, at in facts.scratch_outputs)
            for at, value in enumerate(results)
            for name, tensor in named_tensors(numbered(SlotName.OUTPUT, at), value)
        ]
    for argument, value in arguments if facts.written else ():
        if argument in facts.written and id(value) not in map(id, results):
            outputs += [(name, tensor, False) for name, tensor in named_tensors(argument, value)]
    return outputs


def named_tensors(name: str, value: object) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    if isinstance(value, SEQUENCES):
        return [(f"{name}[{at}]", v) for at, v in enumerate(value) if isinstance(v, torch.Tensor)]
    return []
