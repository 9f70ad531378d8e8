"""The UI and the HTML page under the `equivalent` guarantee, on runs recorded here."""

import re

import pytest
import torch
from torch import nn

from tests.diagnose.jobs import Layer
from tests.training import mlp, train
from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.export import html, layout
from tracetui.report.views.depth import depth_profile
from tracetui.report.views.following import Update
from tracetui.trace.metadata import Guarantee

NAME = "<b>[red]gate"


FORMULAS = {
    "a": torch.sigmoid,
    "harmless": lambda x: (1 + torch.tanh(x / 2)) / 2,
    "faulty": lambda x: torch.sigmoid(1.1 * x),
}


@pytest.fixture
def comparison(recorded, once):
    def record(name, formula, **options):
        def script(run):
            train(mlp(mid=nn.Linear(16, 16), **{NAME: Layer(FORMULAS[formula])}), steps=2)

        return once(name, lambda: recorded(script, name=name, **options))

    def compare(other, *, has_noise=True):
        a, b = (open_trace(record(each, each, sketch=True)) for each in ("a", other))
        noise = [open_trace(record("noise", "a", jitter=True, jitter_seed=1))] * has_noise
        return Comparison(a, b, guarantee=Guarantee.EQUIVALENT, noise=noise)

    return compare


def feed(comparison):
    return lambda report: iter([Update(comparison)])


def test_it_opens_on_the_first_place_and_the_plot_and_the_map_lead_to_rows(
    use, comparison, any_size
):
    @use(feed=feed(comparison("faulty")), size=any_size)
    async def _(user):
        await user.until(lambda: user.app.shown is not None and "← origin" in user.screen)
        first = user.summary.first
        assert user.path == ["step 0", "forward", NAME, "output 0"]
        assert f"{first.distance:.1e}  {first.floor:.1e}" in user.cursor_line
        await user.settle()
        await user.press("p")
        assert re.search("forward.*backward.*gradients.*updates", user.screen)
        assert f"Here output 0 of {NAME} differs by" in user.screen
        await user.press("left", "}", "{")
        assert "within rounding" in user.screen
        await user.press("enter")
        assert user.cursor.status is Status.WITHIN
        await user.press("m")
        assert re.search(rf"{re.escape(NAME)} +●", user.screen)
        assert re.search(r"mid +≈[1-9]", user.screen)
        await user.press("?")
        assert "fold the innermost layers" in user.screen
        await user.press("escape", "escape", "]", "/", "f", "c", "2", "enter")
        assert user.path[-1] == "fc2"
        await user.press("t")
        assert "gap" in user.screen


@pytest.mark.parametrize(("has_noise", "status"), [(True, Status.WITHIN), (False, Status.MEASURED)])
def test_with_no_such_place_it_opens_on_the_furthest_tensor(use, comparison, has_noise, status):
    compared = comparison("harmless", has_noise=has_noise)

    @use(feed=feed(compared))
    async def _(user):
        await user.until(lambda: user.app.shown is not None and "distance" in user.screen)
        await user.settle()
        assert user.cursor.node.measured == compared.result.equivalence.furthest
        assert user.cursor.status is status
        for key in "p", "m", "t", "s", "1", "?":
            await user.press(key)
            assert "origin" not in user.screen or key in "1?"
            await user.press("escape")


def test_a_bug_is_a_jump_that_no_grouping_of_columns_hides(comparison):
    steps = comparison("faulty").measured
    for most in 400, 12:
        profile = depth_profile(steps, 0, most)
        assert len(profile.points) <= most
        at = profile.place_of(steps.first)
        assert all(each.status is Status.WITHIN for each in profile.points[:at])
        assert profile.share(steps.first.distance) - profile.share(steps.first.floor) > 0.4


def test_the_page_has_the_plot_and_the_map_and_names_stay_text(comparison):
    compared = comparison("faulty")
    page = html.render(layout.build(compared.summary, layout.Detail.PAGE, compared))
    plot, _, layers = re.findall("<svg.*?</svg>", page)
    assert all(f'class="{each}"' in plot for each in ("distance", "floor", "band", "origin"))
    assert all(f'class="{each}"' in layers for each in ("within", "beyond", "origin"))
    assert NAME not in page
    assert "output 0 of &lt;b&gt;[red]gate" in plot
