"""The private names that the distributed probe relies on, and that it leaves nothing behind."""

import importlib

import pytest
import torch
import torch.distributed as dist

from recorder.torch_compat import c10d as private

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="no torch.distributed")


def test_the_names_exist():
    assert hasattr(_class_at(private.PARAMETER_GROUPS), private.PARAMETER_GROUPS[2])
    for owner, names in {
        dist: [private.BROADCAST_COALESCED],
        dist.ProcessGroup: [private.START_COALESCING, private.END_COALESCING],
        dist.Reducer: [private.REBUILD_BUCKETS, "_get_zeros_like_grad_buckets"],
        dist.Work: ["_source_rank"],
        **{owner: [name] for owner, name in (private.COLLECT_FUTURES, private.REGISTER_WORK)},
        torch.nn.parallel.DistributedDataParallel: [private.JOINED_REDUCE, private.JOINED_UNUSED],
        _class_at(private.FSDP_GROUP): ["post_backward", "finalize_backward"],
        _class_at(private.FSDP_PARAMETER): ["to_unsharded"],
    }.items():
        assert [name for name in names if not hasattr(owner, name)] == []
    assert any(hasattr(_class_at(private.PIPELINE_STAGE), name) for name in private.SHAPE_INFERENCE)


def _class_at(place):
    return getattr(importlib.import_module(place[0]), place[1])


def test_no_collective_of_this_release_is_missing_from_the_tables():
    words = "reduce", "gather", "scatter", "toall", "to_all", "broadcast", "barrier", "send", "recv"
    methods = {name for name in vars(dist.ProcessGroup) if any(word in name for word in words)}
    assert methods <= set(private.METHODS)
    schemas = {schema.name for schema in torch._C._jit_get_all_schemas()}
    ops = {name for name in schemas if name.startswith(f"{private.FUNCTIONAL}::")}
    ops = {name for name in ops if any(word in name.partition("::")[2] for word in words)}
    assert ops
    assert ops <= set(private.FUNCTIONAL_OPS)


def test_everything_is_put_back(recorded):
    def hooks():
        owners = dist.ProcessGroup, dist.Work, dist.Reducer, private.Future
        kernel = torch._C._dispatch_has_kernel_for_dispatch_key(private.WAIT, "BackendSelect")
        return [dict(vars(owner)) for owner in owners], kernel

    before, during = hooks(), []
    recorded(lambda run: (during.append(hooks()), run.step()))
    assert during != [before]
    assert hooks() == before
