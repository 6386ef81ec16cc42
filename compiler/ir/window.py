"""The sliding window of a convolution or pooling op, and the definition of `same` padding."""

from attrs import frozen

from tcc.dsl.layers import Padding as Padding


@frozen
class WindowAxis:
    stored_name = "Slide"

    size: int = 1
    stride: int = 1
    padding: Padding = "valid"

    def count_outputs(self, length: int) -> int:
        """Return the output length, which is at most 0 if the window does not fit `length`."""
        min_length = 1 if self.padding == "same" else self.size
        return (length - min_length) // self.stride + 1

    def compute_padding(self, length: int) -> tuple[int, int]:
        """Return the (leading, trailing) padding. As in TFLite, trailing gets any odd remainder."""
        total = max(0, (self.count_outputs(length) - 1) * self.stride + self.size - length)
        return total // 2, total - total // 2


@frozen
class Window:
    """A 2-D window. A 1-D layer uses a window with one row."""

    rows: WindowAxis
    columns: WindowAxis

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def stride(self) -> tuple[int, int]:
        return self.rows.stride, self.columns.stride

    @property
    def cell_count(self) -> int:
        return self.rows.size * self.columns.size

    def compute_padding(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [self.rows.compute_padding(rows), self.columns.compute_padding(columns)]

    def has_padding(self, rows: int, columns: int) -> bool:
        return any(map(any, self.compute_padding(rows, columns)))


POINT_WINDOW = Window(WindowAxis(), WindowAxis())


def create_window(size: tuple[int, int], stride: tuple[int, int], padding: Padding) -> Window:
    return Window(WindowAxis(size[0], stride[0], padding), WindowAxis(size[1], stride[1], padding))
