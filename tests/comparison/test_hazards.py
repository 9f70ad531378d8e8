"""The catalogue of nondeterministic ops, against PyTorch's own ops and the recorder."""

import re

import pytest
import torch

from recorder.tensors.op_facts import facts_about
from tests.training import records_in, steps_in
from tracetui.diagnose.hazards import CATALOGUE, OpCall, hazard_of, hazards_for
from tracetui.diagnose.hazards import DeterminismLevel as Mode
from tracetui.report.hazards import race_advice
from tracetui.trace.records import Kind, Launch, Level, Phase, Record, Role, Slot

ATEN = {
    name.removeprefix("aten::").partition(".")[0]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::")
}
CATALOGUED = sorted(name for name in ATEN if hazards_for(f"aten.{name}"))


def hazard(op, mode=Mode.OFF, dtype="float32", index="int64", kernels=(), shape=(64,), **arguments):
    slots = [("self", dtype), ("index", index), ("src", dtype)]
    inputs = tuple(Slot(name, Role.TENSOR, kind, shape, "cuda:0") for name, kind in slots)
    launches = tuple(map(Launch, kernels))
    record = Record(Kind.OP, Phase.BACKWARD, Level.KERNEL, op, inputs=inputs, kernels=launches)
    return hazard_of(OpCall(record, {"deterministic mode": int(mode), **arguments}, {}))


def test_every_aten_name_in_the_catalogue_exists():
    for row in CATALOGUE:
        if row.ops.startswith("aten"):
            names = re.split(r"\|(?![^(]*\))", row.ops.removeprefix(r"aten\.(")[:-3])
            for name in names:
                assert any(re.fullmatch(f"{name}_?", each) for each in ATEN), name


def test_the_recorder_notes_deterministic_mode_for_every_catalogued_op():
    # Traces of earlier releases hold no such slot for these, so the step's settings stand in.
    by_settings = {"bmm", "topk", "cumprod", "cumprod_", "logcumsumexp", "_logcumsumexp"}
    for name in set(CATALOGUED) - by_settings:
        packet = getattr(torch.ops.aten, name)
        assert facts_about(getattr(packet, packet.overloads()[0])).heeds_deterministic_mode, name


@pytest.mark.parametrize(
    ("op", "races_under"),
    [
        ("aten.index_add_", [Mode.OFF]),
        ("aten._scaled_dot_product_flash_attention_backward", [Mode.OFF, Mode.WARN_ONLY]),
        ("aten.grid_sampler_2d_backward", [Mode.OFF, Mode.WARN_ONLY]),
        ("flash_attn._flash_attn_backward", list(Mode)),
        ("aten.reflection_pad2d_backward", [Mode.OFF]),
        ("aten.reflection_pad1d_backward", [Mode.OFF, Mode.WARN_ONLY]),
        ("aten.cumsum", [Mode.OFF]),
        ("aten.cumprod", list(Mode)),
        ("aten.logcumsumexp", list(Mode)),
        ("aten.addmm", []),
    ],
)
def test_what_deterministic_mode_leaves(op, races_under):
    assert [mode for mode in Mode if hazard(op, mode)] == races_under


def test_conditions_rule_out_harmless_calls():
    assert hazard("aten.scatter_add") and not hazard("aten.scatter_add", dtype="int64")
    assert hazard("aten.index_put") and not hazard("aten.index_put", accumulate=True)
    assert not hazard("aten.index_put", index="bool")
    assert not hazard("aten.scatter_reduce", reduce="amax")
    embedding = "aten.embedding_dense_backward"
    assert hazard(embedding, kernels=["compute_grad_weight_atomic_accumulate<float>"])
    assert not hazard(embedding, kernels=["embedding_backward_feature_kernel<float>"])


def test_an_op_that_raises_is_not_sent_to_deterministic_mode():
    op = "aten.nll_loss2d_forward"
    fix, snippet = race_advice(op, hazard(op), Mode.OFF)
    assert "only raises" in fix
    assert "use_deterministic_algorithms" not in snippet


@pytest.mark.parametrize("op", ["aten.cumsum", "aten.cumprod_", "aten.logcumsumexp"])
def test_a_scan_races_only_where_it_is_in_effect_one_dimensional(op):
    assert hazard(op, shape=(1, 64), dim=-1) and hazard(op, shape=(64, 1), dim=0)
    assert not hazard(op, shape=(2, 64), dim=-1) and not hazard(op, shape=(1, 64), dim=0)
    assert not hazard(op, dtype="int64", dim=0) and not hazard(op, shape=(), dim=0)
    assert not hazard(op, dim=7)


def test_flash_attention_3_is_known_by_its_kernel():
    op = "flash_attn_3._flash_attn_backward"
    kernel = "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnBwdSm90<"
    assert hazard(op, Mode.ON, kernels=[kernel])
    assert not hazard(op, kernels=[kernel], deterministic=True)


def test_topk_races_only_in_its_radix_kernel():
    radix = {"k": 64, "kernels": ["kernel_cutlass_kernel_topk_RadixSelectTopK_object"]}
    assert [mode for mode in Mode if hazard("aten.topk", mode, **radix)] == [Mode.OFF]
    assert not hazard("aten.topk", k=64, kernels=["void at::native::sbtopk::gatherTopK<float>"])
    assert not hazard("aten.topk", k=8) and not hazard("aten.topk", k=64, dtype="bfloat16")


def test_bmm_races_only_with_a_sparse_operand(recorded):
    def script(run):
        dense, sparse = torch.ones(2, 3, 3), torch.ones(2, 3, 3).to_sparse()
        run.step()
        run.mark("products", [torch.bmm(dense, dense), torch.bmm(sparse, dense)])
        run.step()

    def races(record):
        inputs = tuple(slot._replace(device="cuda:0") for slot in record.inputs)
        return hazard_of(OpCall(record._replace(inputs=inputs), {}, {})) is not None

    ops = records_in(steps_in(recorded(script, "kernel"))[1], Kind.OP)
    assert [races(each) for each in ops if each.name == "aten.bmm"] == [False, True]
