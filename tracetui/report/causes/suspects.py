"""The spelling of what may have changed the data, and the lines that fix each."""

from collections.abc import Callable, Sequence
from typing import Any

from tracetui.diagnose.sources import Suspect

_SEEDED = {
    "random.SystemRandom": "random.Random(0)",
    "torch.seed": "torch.manual_seed(0)",
    "torch.Generator.seed": "generator.manual_seed(0)",
    "numpy.random.Generator": "numpy.random.default_rng(0)",
}
# What may have changed the data or the first weights, what to do about it, and the code for that.
DATA_SUSPECTS = {
    "position": (
        "an epoch or place that was not restored",
        "Restore whatever chooses the data, such as the epoch and the place in it.",
        'epoch, done = checkpoint["epoch"], checkpoint["done"]  # on resume',
    ),
    "sampler": (
        "the sampler's seed or what it chooses from",
        "Build the sampler alike in both runs, over equally many samples.",
        "print(len(loader.dataset), list(loader.sampler)[:8])  # and compare the two",
    ),
    "generator-object": (
        "a generator object",
        "Give each generator object the same seed and the same draws in both runs.",
        "",
    ),
    "file-order": ("the order of files", "Sort each listing.", "names = sorted(os.listdir(path))"),
    "set-order": (
        "the order of a set",
        "Sort every set before its order is used.",
        "names = sorted(set(names))  # or set PYTHONHASHSEED=0",
    ),
    "content": (
        "other files or constants",
        "Check that both runs read the same files, and prepare them alike.",
        'run.mark("sample", dataset[0])  # or what goes into it, to compare that too',
    ),
    "global-generator": (
        "Python's or NumPy's generator",
        "Seed them before the model is built.",
        "recorder.deterministic(seed=0)",
    ),
    "unfilled": (
        "memory that nothing filled",
        "Fill every parameter: `torch.empty(n)` and `torch.Tensor(n)` leave what was there.",
        "nn.Parameter(torch.zeros(shape))  # in place of torch.empty or torch.Tensor",
    ),
    "weight-source": ("another file or constant", "Fill the weights from the same values.", ""),
}


def call_site(suspect: Suspect) -> str:
    caller = f" (called from {suspect.caller})" if suspect.caller else ""
    worker = ", in a loader's worker" if suspect.in_worker else ""
    return f"`{suspect.function}` at {suspect.source}{caller}{worker}"


def _seeded(suspect: Suspect) -> str:
    if suspect.caller:
        return f"# {suspect.caller}: give this call a seed, which it hands on to {suspect.source}"
    call = _SEEDED.get(suspect.function, f"{suspect.function}(0)")
    if suspect.in_worker:  # each worker's differs, and is the same in every run
        call = call.replace("(0)", "(torch.randint(2**31, ()).item())")
    return f"{call.replace('numpy.', 'np.')}  # at {suspect.source}"


def _sorted(suspect: Suspect) -> str:
    if suspect.caller:
        return f"# {suspect.caller}: sort what this call returns, or give it a sorted list of files"
    if suspect.function.endswith("walk"):
        walk = f"for folder, folders, names in {suspect.function}(path):  # at {suspect.source}"
        return f"{walk}\n    folders.sort()\n    names.sort()"
    key = ", key=lambda entry: entry.name" if suspect.function == "os.scandir" else ""
    call = suspect.function.replace("Path.", "path.")
    arguments = "pattern" if "glob" in call else "" if call.startswith("path.") else "path"
    return f"names = sorted({call}({arguments}){key})  # at {suspect.source}"


def _lines(line: Callable[[Any], str]) -> Callable[[Sequence[Any]], str]:
    return lambda some: "\n".join(filter(None, map(line, some[:4])))


def _either(names: Sequence[str]) -> str:
    *others, last = (DATA_SUSPECTS[name][0] for name in names)
    return f"{', '.join(others)}, or {last}" if others else last


SPELLINGS: dict[str, Callable[[Any], str]] = {
    "call": call_site,
    "seeded": _lines(_seeded),
    "sorted": _lines(_sorted),
    "suspects": _either,
    "remedies": lambda names: " ".join(DATA_SUSPECTS[name][1] for name in names),
    "remedy_lines": _lines(lambda name: DATA_SUSPECTS[name][2]),
}
