import pytest
import torch

from tests.distributed.launching import launch

FIVE_KINDS = ["ddp_no_sync", "fsdp", "tensor_parallel", "pipeline", "megatron"]
LAUNCHES = {
    "two": (2, [*FIVE_KINDS, "timer", "replicas", "late_gather", "save", "load"]),
    "three": (3, ["every_collective", "shards", "load", "killed"]),
    "four": (4, ["hybrid", "fsdp_tensor_parallel", "shards"]),
    "variants": (
        2,
        [
            *("ddp", "ddp_bucket_view", "ddp_comm_hook", "ddp_static_graph", "ddp_unused", "zero"),
            *("by_hand", "by_hand_overlapped", "fsdp_accumulating", "megatron_overlapped"),
            *("zero_bubble", "compiled_ddp", "compiled_tensor_parallel"),
        ],
    ),
}

# What torch 2.6 cannot run on CPUs, recorded or not.
_NEED_FSDP = "fsdp fsdp_accumulating hybrid fsdp_tensor_parallel save load"
_BEYOND_2_6 = {
    **dict.fromkeys(_NEED_FSDP.split(), "FSDP2 does not run on the CPU in torch 2.6"),
    **dict.fromkeys(["pipeline", "zero_bubble"], "pipelines deadlock over Gloo in torch 2.6"),
}
UNSUPPORTED = _BEYOND_2_6 if torch.__version__ < "2.7" else {}


@pytest.fixture(scope="session")
def launched(python, tmp_path_factory):
    """The directory that a task wrote to. Its launch runs when it is first needed."""
    if not torch.distributed.is_available():
        pytest.skip("this build of torch has no torch.distributed")
    done = {}

    def directory_of(task, ranks=None):
        name = next(
            n for n, (size, all) in LAUNCHES.items() if task in all and ranks in (None, size)
        )
        if name not in done:
            size, tasks = LAUNCHES[name]
            tasks = [each for each in tasks if each not in UNSUPPORTED]
            # The three ranks load the checkpoint that the two saved.
            directory = directory_of("save") if name == "three" else tmp_path_factory.mktemp(name)
            done[name] = None
            done[name] = launch(python, size, directory, *tasks, fails="killed" in tasks)
        assert done[name], "its launch failed in an earlier test"
        return done[name]

    def if_supported(task, ranks=None):
        if task in UNSUPPORTED:
            pytest.skip(UNSUPPORTED[task])
        return directory_of(task, ranks)

    return if_supported
