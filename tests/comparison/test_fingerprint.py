from types import SimpleNamespace

import pytest

from tracetui.diagnose.fingerprint import setting_differences
from tracetui.report.settings import setting_row
from tracetui.trace.metadata import Guarantee

CHANGES, MAY, HARMLESS = "changes-bits", "may-change-bits", "harmless"


def differences(a, b, guarantee="rerun", gpu=None):
    sides = (SimpleNamespace(fingerprint={"gpu.model": gpu, **each}) for each in (a, b))
    return setting_differences(*sides, Guarantee(guarantee))


def relevance(key, a=1, b=2, **options):
    (found,) = differences({key: a}, {key: b}, **options)
    assert setting_row(found).why
    return found.relevance


@pytest.mark.parametrize(
    ("key", "on_cpu", "on_gpu"),
    [
        ("torch.num_threads", CHANGES, MAY),
        ("cpu.instruction_set", CHANGES, MAY),
        ("version.torch", CHANGES, CHANGES),
        ("autocast.cpu", CHANGES, CHANGES),
        ("layout.world_size", CHANGES, CHANGES),
        ("cuda.matmul.fp32_precision", HARMLESS, CHANGES),
        ("cudnn.benchmark", HARMLESS, CHANGES),
        ("env.NVIDIA_TF32_OVERRIDE", HARMLESS, CHANGES),
        ("command", MAY, MAY),
        ("seed.torch", MAY, MAY),
        ("env.PYTHONHASHSEED", MAY, MAY),
        ("git.changes", MAY, MAY),
        ("package.transformers", MAY, MAY),
        ("from.a.later.release", MAY, MAY),
        ("layout.host", HARMLESS, HARMLESS),
        ("env.TORCHINDUCTOR_CACHE_DIR", HARMLESS, HARMLESS),
        ("env.NCCL_DEBUG", HARMLESS, HARMLESS),
        ("env.CUDA_VISIBLE_DEVICES", HARMLESS, HARMLESS),
    ],
)
def test_a_setting_is_judged_by_the_device_that_trains(key, on_cpu, on_gpu):
    assert (relevance(key), relevance(key, gpu="H100")) == (on_cpu, on_gpu)


def test_only_what_differs_is_shown_and_the_gravest_first():
    same = {"version.torch": "2.13", "optimizer.SGD.clip": float("nan")}
    a = same | {"layout.host": "a", "git.commit": "a", "torch.num_threads": 1}
    b = same | {"layout.host": "b", "git.commit": "b", "torch.num_threads": 2}
    keys = [each.key for each in differences(a, b)]
    assert keys == ["torch.num_threads", "git.commit", "layout.host"]


def test_the_guarantee_allows_some_differences():
    assert relevance("layout.world_size", guarantee="reshard") == HARMLESS
    assert relevance("model.GPT.structure", guarantee="reshard") == MAY
    assert relevance("version.torch", guarantee="reshard") == MAY
    assert relevance("seed.torch", guarantee="resume") == HARMLESS
    assert relevance("torch.num_threads", guarantee="cluster") == CHANGES


def test_output_paths_do_not_make_a_command_suspect():
    assert relevance("command", "t.py --out a --lr 1", "t.py --out b --lr 1") == HARMLESS
    assert relevance("command", "t.py output_dir=a", "t.py output_dir=b") == HARMLESS
    assert relevance("command", "t.py --out a --lr 1", "t.py --out b --lr 2") == MAY
    assert relevance("command", "t.py", "t.py --resume c.pt") == MAY
    assert relevance("command", "t.py", "t.py --resume c.pt", guarantee="resume") == HARMLESS
    assert relevance("command", "t.py 'cut short", "t.py") == MAY


def test_what_one_trace_lacks_is_not_blamed():
    found = differences({"package.tqdm": "4", "package.flash_attn": "2", "autocast.cpu": "off"}, {})
    assert {each.key: each.relevance for each in found} == {
        "package.flash_attn": MAY,
        "autocast.cpu": MAY,
    }


def test_loaders_are_matched_by_what_they_are_and_not_by_their_order():
    def loaders(*shuffles):
        named = zip(("loader", "loader#2"), shuffles, strict=False)
        return {f"{name}.sampler.shuffle": shuffle for name, shuffle in named}

    assert not differences(loaders(False, True), loaders(True, False))
    (found,) = differences(loaders(False, True), loaders(True))
    assert (found.a, found.b) == (False, None)
    assert len(differences(loaders(True), loaders(False, True))) == 1
