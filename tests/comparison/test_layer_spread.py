from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.scripted_runs import LAYERS, Script
from tracetui.comparison.result import RankRole
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import RankRow
from tracetui.report.views.layer_spread import Aspect, LayerSpread, Match
from tracetui.report.views.timeline import rank_groups
from tracetui.report.words import rank_ranges
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Level

SAMPLES = Path(__file__).parents[2] / "samples" / "traces"


def differing(spread, step, aspect):
    matches = spread.at(step).matches[:, aspect]
    return [
        each.label
        for each, match in zip(spread.layers, matches, strict=True)
        if match == Match.DIFFERS
    ]


@pytest.mark.parametrize("b_model", ["Net", "Renamed"])
def test_a_difference_spreads_forward_in_outputs_and_backward_in_gradients(tmp_path, b_model):
    spread = LayerSpread(Script(b_model=b_model).compare(tmp_path), 0, 4)
    assert [layer.label for layer in spread.layers] == ["(batch)", *LAYERS, "(loss)"]
    assert spread.layers[spread.origin].label == LAYERS[3]
    assert not any(differing(spread, 3, aspect) for aspect in Aspect)
    assert differing(spread, 4, Aspect.OUTPUTS) == list(LAYERS[3:])
    assert differing(spread, 4, Aspect.GRADIENTS) == list(LAYERS[:4])
    assert differing(spread, 5, Aspect.WEIGHTS) == list(LAYERS)


def test_step_level_has_gradients_and_weights_and_claims_nothing_of_outputs(tmp_path):
    spread = LayerSpread(Script(level=Level.STEP).compare(tmp_path), 0, 4)
    assert differing(spread, 4, Aspect.WEIGHTS) == list(LAYERS[:4])
    assert set(spread.at(4).matches[1:-1, Aspect.OUTPUTS]) == {Match.UNSEEN}
    assert not spread.has_growth
    assert np.isnan(spread.at(4).growth).all()


def test_statistics_show_the_growth(tmp_path):
    spread = LayerSpread(Script(stats=True).compare(tmp_path), 0, 4)
    growth = [spread.at(step).growth[1, Aspect.WEIGHTS] for step in (3, 4, 6)]
    assert growth == pytest.approx([0, 2e-8, 2e-6], rel=1e-3)


def test_a_step_that_one_side_lacks_is_unseen(tmp_path):
    spread = LayerSpread(Script(b_steps=range(8)).compare(tmp_path), 0, 4)
    assert not spread.at(9).matches.any()


def test_under_reshard_no_step_is_compared(tmp_path):
    assert not LayerSpread(Script().compare(tmp_path, guarantee=Guarantee.RESHARD), 0, 4).layers


def test_a_folded_layer_differs_if_anything_in_it_does(tmp_path):
    spread = LayerSpread(Script(layer=4).compare(tmp_path), 0, 4)
    groups = spread.folded(2)
    outputs = spread.at(4).folded(groups.values()).matches[:, Aspect.OUTPUTS]
    found = {layer.label: match for layer, match in zip(groups, outputs, strict=True)}
    assert (found["blocks.0"], found["blocks.1"]) == (Match.EQUAL, Match.DIFFERS)


@pytest.mark.parametrize("name", ["bit-flip", "healed", "rng"])
def test_on_real_runs_it_agrees_with_the_aligned_records(name):
    comparison = Comparison(*(open_trace(SAMPLES / name / f"{side}.trace") for side in "ab"))
    expected = {
        pair.record.module or "(root)"
        for pair in comparison.step_diff(3, 0).pairs
        if pair.record.kind is Kind.OUTPUT and any(a.decides for a, _ in pair.differing)
    }
    assert expected
    assert set(differing(LayerSpread(comparison, 0, 3), 3, Aspect.OUTPUTS)) - {"(loss)"} == expected


def test_ranks_fold_by_what_they_show_and_a_missing_one_has_a_row(tmp_path):
    comparison = Script(ranks=4, faulty_ranks=(2,)).compare(tmp_path)
    rows = RankRow((2,), RankRole.ORIGIN, (), ""), RankRow((4,), RankRole.MISSING, (), "")
    comparison.summary = replace(comparison.summary, ranks=rows)
    groups = rank_groups(comparison)
    assert [group.ranks for group in groups] == [(2,), (4,), (0, 1, 3)]
    assert [len(group.steps.span) for group in groups] == [12, 0, 12]


def test_ranks_are_spelled_as_ranges():
    assert rank_ranges([5, 0, 1, 2]) == "0-2, 5"
    assert rank_ranges(range(0, 100, 2), 2) == "0, 2 and 48 more"
