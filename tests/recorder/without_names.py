"""Record one small run for each private name given, in a process whose PyTorch lacks it.

Usage: without_names.py plain|compiled|ranks LEVEL DIRECTORY NAME...

PyTorch itself still finds the name, as it would after renaming it. Each process is forked before
the recorder is imported. The NAME `intact` takes nothing away, and `unrecorded` records nothing.
"""

import contextlib
import importlib
import inspect
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


def refuse_the_recorder(name):
    if sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "recorder":
        raise AttributeError(name)


def take_away(path):
    owner_path, _, name = path.rpartition(".")
    owner = sys.modules.get(owner_path) or pkgutil.resolve_name(owner_path)
    if not isinstance(owner, ModuleType):
        name = next((each for each in name.split("|") if hasattr(owner, each)), name)
    original = inspect.getattr_static(owner, name, None)

    class Module(ModuleType):
        def __getattribute__(self, asked):
            if asked in name.split("|"):
                refuse_the_recorder(asked)
            return super().__getattribute__(asked)

    class Attribute:
        def __get__(self, instance, kind):
            refuse_the_recorder(name)
            if hasattr(original, "__get__"):
                return original.__get__(instance, kind)
            return original if instance is None else vars(instance).get(name, original)

        def __set__(self, instance, value):
            vars(instance)[name] = value

    if isinstance(owner, ModuleType):
        owner.__class__ = Module
    else:
        getattr(owner, "__dataclass_fields__", {}).pop(name, None)
        setattr(owner, name, Attribute())


def train(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    forward = wrap(model)
    for batch in DataLoader(torch.randn(6, 4), batch_size=2):
        optimizer.zero_grad()
        loss = forward(batch).prod()
        loss.backward()
        optimizer.step()
        if dist.is_initialized():
            dist.all_reduce(loss.detach(), async_op=True).wait()
    return b"".join(each.detach().numpy().tobytes() for each in model.parameters())


def run(name, rank):
    if "." in name:
        take_away(name)
    if scenario == "ranks":
        store = dist.FileStore(str(directory / f"{name}.store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    import recorder

    recording = recorder.record(directory / f"{name}.trace", level=level, run_id="one")
    with contextlib.nullcontext() if name == "unrecorded" else recording:
        (directory / f"{name}.{rank}.weights").write_bytes(train(WRAPS[scenario]))
    if scenario == "ranks":
        dist.barrier()


def fork(name, rank):
    if process := os.fork():
        return process
    with open(directory / f"{name}.{rank}.stderr", "w") as stderr:
        os.dup2(stderr.fileno(), 2)
    try:
        run(name, rank)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)


WRAPS = {"plain": lambda model: model, "compiled": torch.compile}
WRAPS["ranks"] = nn.parallel.DistributedDataParallel
IMPORTS = {
    "compiled": ["torch._inductor.runtime.triton_heuristics"],
    "ranks": ["torch.distributed.fsdp", "torch.distributed.pipelining"],
}

scenario, level, directory, names = sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:]
torch.set_num_threads(1)
for module in IMPORTS.get(scenario, ()):
    importlib.import_module(module)
train(WRAPS["compiled" if scenario == "compiled" else "plain"])  # so that no child pays for imports
for name in names:
    for process in [fork(name, rank) for rank in range(2 if scenario == "ranks" else 1)]:
        os.waitpid(process, 0)
