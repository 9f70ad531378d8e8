"""Find a name that a release of PyTorch may not have."""

import sys
from typing import Any


def find(path: str, otherwise: Any = None) -> Any:
    """What a dotted path names, in a module that is already imported."""
    module, attributes = path, list[str]()
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    found = sys.modules.get(module)
    for name in attributes:
        fields: Any = getattr(found, "__dataclass_fields__", {}) if isinstance(found, type) else {}
        found = getattr(found, name, fields.get(name))
        if found is None:
            return otherwise
    return otherwise if found is None else found
