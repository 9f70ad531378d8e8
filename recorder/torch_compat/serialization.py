"""The private functions through which checkpoints are written and read.

tests/recorder/test_checkpoints.py goes through each of them.
"""

from types import FrameType

TORCH = "torch.serialization"
SAVE = ("_save", "_legacy_save")
LOAD = ("_load", "_legacy_load")
MAPPED_FILE = "overall_storage"  # the argument of `_load` under `mmap=True`
FILE_ARGUMENTS = ("f", "filename")  # of the public functions that call these, here and below

SAFETENSORS = "safetensors.torch"
FLATTEN = ("_flatten", "_flatten_as_ptr")  # by release; `save` and `save_file` both call it
FROM_BYTES = "_view2torch"

DCP = "torch.distributed.checkpoint"
DCP_SAVER, DCP_LOADER = f"{DCP}.state_dict_saver", f"{DCP}.state_dict_loader"
DCP_GATHER = "_stateful_to_state_dict"  # `save` and `async_save` call it
DCP_WRITE = "_save_state_dict"  # and the older `save_state_dict` only this
DCP_READ = "_load_state_dict"

# These use torch.save and torch.load to pickle a tensor, to fill a cache, or to write a shard.
_OWN_USES = ("torch.storage", "torch.distributed.", "torch._", "torch.multiprocessing")
_DCP_WRITERS = (f"{DCP}._async", "concurrent.futures")
_MOST_FRAMES = 6


def is_internal(caller: FrameType, *, gathers: bool = False) -> bool:
    """Whether the function that this frame called handles nothing new of the script's."""
    module = _module(caller)
    if module == TORCH:
        return _module(caller.f_back).startswith(_OWN_USES)
    if module != DCP_SAVER:
        return False
    if not gathers:
        return caller.f_code.co_name != "save_state_dict"
    frame: FrameType | None = caller  # past the decorators of `save`
    for _ in range(_MOST_FRAMES):
        frame = frame.f_back if frame else None
        if not (module := _module(frame)).startswith("torch.") or module.startswith(_DCP_WRITERS):
            break
    return module.startswith(_DCP_WRITERS) and caller.f_code.co_name == "save"


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))
