"""Ops that compute other bits under any dispatch mode, and so are run outside ours.

PyTorch takes an active mode for a tensor subclass, and then picks formulas that are safe for
subclasses. Each of these is recorded as one op.
"""

# Backward formulas, by the name of their autograd node.
SENSITIVE_NODES = {
    "ProdBackward0": "aten.prod_backward",
    "ProdBackward1": "aten.prod_backward",
    "CumprodBackward0": "aten.cumprod_backward",
    "MaskedFillBackward1": "aten.masked_fill_backward",
}

# Composite ops, which decompose before a mode could see them.
SENSITIVE_COMPOSITES = (
    "linalg_svdvals",
    "linalg_eigvalsh",
    "linalg_eigvals",
)
