"""Ops that compute other bits under any dispatch mode, and so are run outside ours.

PyTorch takes an active mode for a tensor subclass, and then picks formulas that are safe for
subclasses. Listed are the callers of ATen's `isTensorSubclassLike` whose two formulas differ in
rounding, dtype, the sign of zero, or strides, which set the order of later sums. Each is recorded
as one op, also on a release whose two formulas agree.
"""

from collections.abc import Callable

from torch import Tensor, ops

_ATEN = ops.aten

RECOMPILED = "this release of torch compiles otherwise under kernel-level recording"

# Wraps the node of an in-place op on a view, and does not say which op that was.
VIEW_WRITE_NODE = "CopySlices"

# Backward formulas, by the name of their autograd node.
SENSITIVE_NODES = {
    "BinaryCrossEntropyWithLogitsBackward0": "aten.binary_cross_entropy_with_logits_backward",
    "ClampBackward0": "aten.clamp_backward",
    "ClampMaxBackward1": "aten.clamp_max_backward",
    "ClampMinBackward1": "aten.clamp_min_backward",
    "FmaxBackward0": "aten.fmax_backward",
    "FminBackward0": "aten.fmin_backward",
    "LinalgDetBackward0": "aten.linalg_det_backward",
    "LinalgEigBackward0": "aten.linalg_eig_backward",  # skips a check that raises
    "LinalgHouseholderProductBackward0": "aten.linalg_householder_product_backward",
    "MaskedFillBackward1": "aten.masked_fill_backward",
    "MaskedSelectBackward0": "aten.masked_select_backward",
    "MaxBackward1": "aten.max_backward",
    "MaximumBackward0": "aten.maximum_backward",
    "MedianBackward0": "aten.median_backward",
    "MinBackward1": "aten.min_backward",
    "MinimumBackward0": "aten.minimum_backward",
    "NanmedianBackward0": "aten.nanmedian_backward",
    "OrmqrBackward0": "aten.ormqr_backward",
    "ProdBackward0": "aten.prod_backward",
    "ProdBackward1": "aten.prod_backward",
}

# The in-place ops with such a formula, and the node that they would have made off a view.
SENSITIVE_WRITES = {
    _ATEN.clamp_.Tensor: "ClampBackward0",
    _ATEN.clamp_max_.Tensor: "ClampMaxBackward1",
    _ATEN.clamp_min_.Tensor: "ClampMinBackward1",
    _ATEN.masked_fill_.Tensor: "MaskedFillBackward1",
}
MAY_BE_SENSITIVE = frozenset({*SENSITIVE_NODES, VIEW_WRITE_NODE})

# Forward-mode formulas run inside the op's autograd kernel, where the mode cannot be left.
SENSITIVE_TANGENTS = frozenset(
    {"aten.prod", "aten.native_layer_norm", "aten.native_group_norm", "aten._fused_rms_norm"}
    | {"aten.native_batch_norm", "aten._native_batch_norm_legit", "aten._batch_norm_with_update"}
    | {"aten.cudnn_batch_norm", "aten.miopen_batch_norm"}
)


def _always(*_: object, **__: object) -> bool:
    return True


def _broadcasts_one_matrix(left: Tensor, right: Tensor, **_: object) -> bool:
    return left.dim() == right.dim() == 3 and (left.shape[0] == 1) != (right.shape[0] == 1)


def _has_bias_of_another_dtype(input: Tensor, _: Tensor, bias: Tensor | None = None) -> bool:
    return bias is not None and bias.dtype != input.dtype


def _smooths_weighted_labels(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> bool:
    return weight is not None and label_smoothing > 0


# Composite ops, which decompose before a mode could see them, and the calls that are affected.
SENSITIVE_COMPOSITES: dict[str, Callable[..., bool]] = {
    "bilinear": _always,
    "cross_entropy_loss": _smooths_weighted_labels,
    "ctc_loss.Tensor": _always,
    "cumprod_backward": _always,
    "linalg_eigvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_svdvals": _always,
    "linear": _has_bias_of_another_dtype,
    "matmul": _broadcasts_one_matrix,
    "matmul.out": _broadcasts_one_matrix,
    "max_pool1d": _always,
    "pinverse": _always,
}

# Kernels that call other ops, which autocast then casts. A composite op that turns autocast off
# and calls one of them (bilinear, pinverse) must be listed above.
AUTOCAST_INSIDE = frozenset(
    {"aten::linalg_pinv", "aten::linalg_polar", "aten::_trilinear"}
    | {"aten::affine_grid_generator", "aten::_transformer_encoder_layer_fwd"}
)

# Other kernels that give `matmul` a view of a weight, which must be tracked under inference_mode.
VIEWS_INSIDE = frozenset({"aten::_native_multi_head_attention"})
