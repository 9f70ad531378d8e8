"""Device kernels in the tree. A CPU launches none, so they are written into a sample's records."""

import pytest

from tracetui.trace.records import Kind, Launch

LONG = "void at::native::reduce<[bold]512, float*[/]>" + "(at::native::Op<int[2]>, float*)" * 12
LAUNCHES = (Launch(LONG, (64, 1, 1), (128, 1, 1), 7), Launch("fill<*>", (1, 1, 1), (32, 1, 1), 7))


def launching(launches):
    return lambda record: record._replace(kernels=launches) if record.kind is Kind.OP else record


@pytest.fixture
def traces(pair, rewrite, once):
    copies = (rewrite(path, path.name, change=launching(LAUNCHES)) for path in pair("bit-flip"))
    return once("traces", lambda: list(copies))


def test_it_opens_on_the_op_and_its_kernels_keep_the_finding_in_view(use, traces, size):
    @use(*traces, size=size)
    async def _(user):
        first, cause = user.summary.first, user.summary.cause
        assert user.cursor.node.kind.value == "op"
        assert "← origin" in user.cursor_line
        for keys, kernel in [("", LONG[:36]), ("ll", LONG[:36]), ("j", "fill<*>")]:
            await user.press(*keys)
            for text in (first.explanation, cause.evidence, cause.fix, kernel):
                assert user.reads(text, "#pane")
            assert ("← origin" in user.cursor_line) == (not keys)


def test_a_long_name_keeps_its_start_and_its_launch_shape_in_the_tree(use, traces):
    @use(*traces)
    async def _(user):
        await user.press("l", "l")
        assert "void at::native::reduce<[bold]512" in user.cursor_line
        assert user.cursor_line.endswith("block 128x1x1)")
        await user.press("s")
        assert LONG.replace(" ", "") in "".join(user.screen.split())


def test_jumps_stop_at_ops_and_never_at_their_kernels(use, traces):
    @use(*traces)
    async def _(user):
        origin = user.path
        await user.press("l", "l", "[")
        assert user.path == origin
        await user.press("l", "]")
        assert user.path[: len(origin)] != origin
        for key in "]]]}[[{":
            await user.press(key)
            assert not user.cursor.is_kernel
        await user.press("o")
        assert user.path == origin


def test_a_kernel_downstream_shows_its_stream_and_its_ops_tensors(use, traces):
    @use(*traces, size=(200, 50))
    async def _(user):
        await user.press("]")
        while not user.cursor.can_open:
            await user.press("]")
        row = next(row for row in user.cursor.node.rows if row.differs)
        await user.press("l", "l", "j")
        assert user.cursor.is_kernel
        for text in ("fill<*>", "stream 7", f"{row.a.value} {row.b.value}"):
            assert user.reads(text, "#pane")
