"""The cause rules. Every module here is loaded; `ranking.py` shows how to write one."""

import functools
import importlib
import pkgutil

from ..ranking import Rule


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    found: dict[str, Rule] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for each in vars(importlib.import_module(module.name)).values():
            if isinstance(each, Rule) and found.setdefault(each.id, each) is not each:
                raise ValueError(f"Two cause rules have the id {each.id!r}.")
    return tuple(found.values())
