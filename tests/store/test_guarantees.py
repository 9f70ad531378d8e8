from pathlib import Path

import pytest

from tracetui.job.guarantees import REQUIREMENTS, check, missing_environment
from tracetui.report.guarantees import PROMISES
from tracetui.trace.metadata import Guarantee

CPU = {
    "seed.torch": 0,
    "torch.num_threads": 1,
    "torch.deterministic_algorithms": False,
    "torch.deterministic_warn_only": False,
    "cudnn.benchmark": False,
    "version.torch": "2.13.0",
    "gpu.model": None,
    "env.PYTHONHASHSEED": "0",
}
GPU = CPU | {"gpu.model": "H100", "torch.deterministic_algorithms": True}
NCCL = GPU | {"layout.world_size": 8, "layout.backend": "nccl"}
FLASH = GPU | {"package.flash_attn": "2.8"}
ENGINE = FLASH | {"package.transformer_engine": "2"}
NVTE = "env.NVTE_ALLOW_NONDETERMINISTIC_ALGO"


def unmet(run, guarantee="rerun"):
    checks = check(run, Guarantee(guarantee))
    return {c.requirement.key: c.status.value for c in checks if c.status != "met"}


def test_every_guarantee_has_its_promise():
    assert set(PROMISES) == set(Guarantee)


def test_what_deterministic_mode_sets_is_accepted():
    assert all(each.accepts(each.value) for each in REQUIREMENTS if each.value is not None)


@pytest.mark.parametrize(
    ("run", "key"),
    [
        (CPU | {"torch.num_threads": 2}, "torch.deterministic_algorithms"),
        (CPU | {"seed.torch": 2**63 + 5}, "seed.torch"),
        (CPU | {"env.OMP_DYNAMIC": "TRUE"}, "env.OMP_DYNAMIC"),
        (GPU | {"cudnn.benchmark": True}, "cudnn.benchmark"),
        (GPU | {"changed.cudnn.benchmark": "True from step 3"}, "cudnn.benchmark"),
        (GPU | {"torch.deterministic_warn_only": True}, "torch.deterministic_warn_only"),
        (GPU | {"version.torch": "2.6.0+cu124"}, "env.CUBLAS_WORKSPACE_CONFIG"),
        (GPU | {"inductor.deterministic": False}, "inductor.deterministic"),
        (ENGINE | {f"late.{NVTE}": "its attention is built"}, NVTE),
        (FLASH | {"package.transformers": "5"}, "env.FLASH_ATTENTION_DETERMINISTIC"),
        (CPU | {"loader#2.num_workers": 2, "loader#2.in_order": False}, "loader.in_order"),
    ],
)
def test_one_setting_breaks_a_rerun_and_never_a_reshard(run, key):
    assert unmet(run) == {key: "broken"}
    assert unmet(run, "reshard") == {}


def test_a_requirement_applies_only_where_it_can_matter():
    assert unmet(CPU | {"cudnn.benchmark": True}) == unmet(GPU) == {}
    assert unmet(NCCL | {"layout.backend": "gloo"}, "cluster") == {}


def test_other_nodes_need_what_the_same_nodes_do_not():
    keys = ["env.NCCL_ALGO", "env.NCCL_NVLS_ENABLE"]
    assert unmet(NCCL) == dict.fromkeys(keys, "advised")
    assert unmet(NCCL, "cluster") == dict.fromkeys(keys, "broken")
    assert unmet(CPU, "cluster") == {"env.OMP_NUM_THREADS": "broken"}


def test_a_variable_that_came_too_late_does_not_count():
    run = NCCL | {"env.NCCL_ALGO": "Ring", "env.NCCL_NVLS_ENABLE": "0"}
    assert unmet(run, "cluster") == {}
    assert unmet(run | {"late.env.NCCL_ALGO": "x"}, "cluster") == {"env.NCCL_ALGO": "broken"}


def test_a_lost_fingerprint_meets_nothing():
    assert {each.status.value for each in check({}, Guarantee.RERUN)} == {"unknown"}


def test_the_users_own_variables_are_left_alone():
    added = missing_environment(Guarantee.RERUN, {"NCCL_ALGO": "Tree"})
    assert added["PYTHONHASHSEED"] == "0"
    assert "NCCL_ALGO" not in added and "OMP_NUM_THREADS" not in added


def test_the_manual_lists_every_requirement():
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "guarantees.md").read_text()
    assert [each.key for each in REQUIREMENTS if f"| `{each.key}` |" not in manual] == []


def test_transformer_engine_heeds_torchs_own_switch():
    assert unmet(ENGINE) == {}
    assert NVTE in unmet(ENGINE | {"torch.deterministic_algorithms": False})


def test_no_setting_vouches_for_flash_attention_that_the_script_calls_itself():
    assert unmet(FLASH) == {"flash_attention.deterministic": "unknown"}


@pytest.mark.parametrize(
    ("value", "with_ddp", "with_shards"),
    [
        ("Ring", True, True),
        ("ring;allreduce:tree", True, True),
        ("AllReduce:Tree;ReduceScatter:Ring;allgather:ring,pat", True, True),
        ("^tree,collnetdirect,collnetchain,nvls,nvlstree,pat", True, True),
        ("allreduce:ring", True, False),
        ("ring;allreduce:ring,tree", False, False),
        ("allgather:ring", False, False),
        ("Ring,Tree", False, False),
        ("^Tree", False, False),
        ("NVLS", False, False),
        ("ring;allreduce:NVLSTree", False, False),
        ("fastest", False, False),
    ],
)
def test_nccl_algo_is_read_as_nccl_reads_it(value, with_ddp, with_shards):
    run = NCCL | {"env.NCCL_ALGO": value, "env.NCCL_NVLS_ENABLE": "0"}
    assert (not unmet(run, "cluster")) == with_ddp
    assert (not unmet(run | {"layout.mesh": "dp 8"}, "cluster")) == with_shards
