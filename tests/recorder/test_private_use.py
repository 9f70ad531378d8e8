"""Only recorder/torch_compat may use a private PyTorch name, so a release breaks one package."""

import ast
import re
from pathlib import Path

import pytest

RECORDER = Path(__file__).parents[2] / "recorder"
FILES = [path for path in sorted(RECORDER.rglob("*.py")) if "torch_compat" not in path.parts]

PRIVATE = re.compile(r"_(?!_)\w+")
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\._(?!_)[\w.]+|_\w+::\w+")
PYTHONS_OWN = {"_getframe", "_exit", "_fields", "_replace", "_asdict", "_make"}
# Their strings name ATen ops, or the insides of libraries other than PyTorch.
OTHER_STRINGS = ("tensors/op_facts.py", "adapters/")
OUR_METHODS = {
    name for path in FILES for name in re.findall(r"def (_\w+)\(\s*self\b", path.read_text())
}


def private_names(source, *, strings=True):
    """Private attributes of other objects, private imports from torch, and strings for either."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = PYTHONS_OWN | {
        node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")
    }
    own |= {node.name for node in nodes if isinstance(node, ast.ClassDef)} | OUR_METHODS
    names, paths = [node.attr for node in attributes], []
    for node in nodes:
        match node:
            case ast.Import(aliases):
                paths += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, 0):
                paths += [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(str(text)):
                paths.append(text)
                names += [text] if strings and "tracetui" not in text else []
    return {name for name in names if PRIVATE.fullmatch(name) and name not in own} | {
        path for path in paths if PRIVATE_PATH.fullmatch(path)
    }


def test_no_other_file_uses_one():
    found = {}
    for path in FILES:
        name = path.relative_to(RECORDER).as_posix()
        if names := private_names(path.read_text(), strings=not name.startswith(OTHER_STRINGS)):
            found[name] = names
    assert FILES and not found


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C.Future", "_C"),
        ("tensor._version", "_version"),
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils import _pytree", "torch.utils._pytree"),
        ("getattr(module, '_modules')", "_modules"),
        ("'torch._inductor.config' in sys.modules", "torch._inductor.config"),
        ("intercept('_dtensor::shard_dim_alltoall')", "_dtensor::shard_dim_alltoall"),
    ],
)
def test_each_way_to_use_one_is_found(source, name):
    assert private_names(source) == {name}


def test_our_own_and_pythons_are_not():
    assert not private_names("self._size == other._size; sys._getframe(); kind.__name__")
