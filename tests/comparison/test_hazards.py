"""The catalogue of nondeterministic ops, against PyTorch's own ops and the recorder."""

import re

import pytest
import torch

from recorder.tensors.op_facts import facts_about
from tracetui.diagnose.hazards import CATALOGUE, OpCall, hazard_of, hazards_for
from tracetui.diagnose.hazards import DeterminismLevel as Mode
from tracetui.report.causes.templates import race_advice
from tracetui.trace.records import Kind, Launch, Level, Phase, Record, Role, Slot

ATEN = {
    name.removeprefix("aten::").partition(".")[0]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::")
}
CATALOGUED = sorted(name for name in ATEN if hazards_for(f"aten.{name}"))


def hazard(op, mode=Mode.OFF, dtype="float32", index="int64", kernels=(), **arguments):
    slots = [("self", dtype), ("index", index), ("src", dtype)]
    inputs = tuple(Slot(name, Role.TENSOR, kind, (64,), "cuda:0") for name, kind in slots)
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
    for name in CATALOGUED:
        packet = getattr(torch.ops.aten, name)
        assert facts_about(getattr(packet, packet.overloads()[0])).heeds_deterministic_mode, name


@pytest.mark.parametrize(
    ("op", "races_under"),
    [
        ("aten.index_add_", [Mode.OFF]),
        ("aten._scaled_dot_product_flash_attention_backward", [Mode.OFF, Mode.WARN_ONLY]),
        ("aten.grid_sampler_2d_backward", [Mode.OFF, Mode.WARN_ONLY]),
        ("flash_attn._flash_attn_backward", list(Mode)),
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
