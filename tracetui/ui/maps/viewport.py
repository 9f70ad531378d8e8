"""Which steps are in view, at what zoom, and where the cursor is."""

from tracetui.report.views.timeline import split_steps, stride_for


class Viewport:
    """The steps in view. Columns start at multiples of the stride, so panning keeps the samples."""

    def __init__(self, *, stride: int | None = None) -> None:
        self.span = range(0)
        self.cursor = 0
        self._room = 1  # in columns
        self._zoom = stride  # None: every step is in view
        self._start = 0

    @property
    def stride(self) -> int:
        whole = stride_for(self.span, self._room)
        return min(self._zoom or whole, whole)

    @property
    def steps(self) -> range:
        return range(self._start, min(self._start + self.stride * self._room, self.span.stop))

    @property
    def columns(self) -> list[range]:
        return split_steps(self.steps, self.stride)

    @property
    def column(self) -> int:
        """The index of the cursor's column."""
        return (self.cursor - self._start) // self.stride

    def fit(self, span: range, room: int) -> None:
        if span and (span, max(1, room)) != (self.span, self._room):
            self.span, self._room = span, max(1, room)
            self._start_at(self._start)
            self.go(self.cursor)

    def go(self, step: int) -> None:
        self.cursor = _within(step, self.span) if self.span else step
        if self.span and self.cursor not in self.steps:
            self._start_at(self.cursor - self._room // 2 * self.stride)

    def start_near(self, step: int, before: int) -> None:
        """Set where to open, once the span and the room are known."""
        self.cursor, self._start = step, step - before

    def pan(self, columns: int) -> None:
        self._start_at(self._start + columns * self.stride)
        if self.span:
            self.cursor = _within(self.cursor, self.steps)

    def zoom(self, direction: int) -> None:
        """Zoom in for 1 and out for -1, by powers of two, with the cursor kept in its column."""
        column = self.column * self._room // max(1, len(self.columns))
        if direction > 0:
            self._zoom = 1 << max(0, (self.stride - 1).bit_length() - 1)
        else:
            self._zoom = 1 << self.stride.bit_length()
            if self._zoom >= stride_for(self.span, self._room):
                self._zoom = None
        self._start_at(self.cursor - column * self.stride)

    def show_all(self) -> None:
        self._zoom = None
        self._start_at(self.span.start)

    def _start_at(self, step: int) -> None:
        last = max(0, stride_for(self.span, self.stride) - self._room)
        column = _within((step - self.span.start) // self.stride, range(last + 1))
        self._start = self.span.start + column * self.stride


def _within(step: int, steps: range) -> int:
    return max(steps.start, min(step, steps.stop - 1))
