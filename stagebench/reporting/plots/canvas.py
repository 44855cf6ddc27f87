"""Styles and helpers that all figures share."""

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

ARM_COLORS = {"baseline": "#59636e", "idea": "#0b62c4"}
VERDICT_COLORS = {
    "helps": "#1a7f37",
    "harms": "#c62828",
    "negligible": "#59636e",
    "inconclusive": "#a86500",
}
BAND_COLOR = "#e6e9ed"
FONT_SIZE = 10
"""The font size in points."""
LINE_HEIGHT = 0.18
"""The height of a text line in inches, the unit of every size except `FONT_SIZE`."""
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stagebench",
    "pdf.fonttype": 42,  # TrueType, because journals reject Type 3 fonts
    "text.parse_math": False,
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,
    "legend.frameon": False,
}
_matplotlib_lock = threading.RLock()


@contextmanager
def open_canvas(width: float, height: float) -> Iterator[Axes]:
    with _matplotlib_lock, matplotlib.rc_context(_STYLE):
        yield Figure((width, height)).add_axes((0, 0, 1, 1))


def render_figure(axes: Axes, file_format: str) -> bytes:
    """Return the figure in `file_format`, with margins that fit labels of any length."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    width, height = figure.get_size_inches()
    left_margin = bottom_margin = right_margin = top_margin = 0.1
    if axes.axison:
        x_labels, y_labels = (_get_tick_labels(axis) for axis in (axes.xaxis, axes.yaxis))
        left_margin += (
            0.1
            + max(map(measure_text_width, y_labels), default=0)
            + LINE_HEIGHT * _count_lines(axes.get_ylabel())
        )
        bottom_margin += 0.05 + LINE_HEIGHT * (1 + _count_lines(axes.get_xlabel()))
        right_margin += measure_text_width(x_labels[-1]) / 2 if x_labels else 0
        top_margin += 1.2 * LINE_HEIGHT * (axes.get_legend() is not None)
    axes_size = (
        (width - left_margin - right_margin) / width,
        (height - bottom_margin - top_margin) / height,
    )
    axes.set_position((left_margin / width, bottom_margin / height, *axes_size))
    output_buffer = io.BytesIO()
    metadata_by_format = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    figure.savefig(output_buffer, format=file_format, metadata=metadata_by_format.get(file_format))
    return output_buffer.getvalue()


def measure_text_width(text: str) -> float:
    """Return the width of the longest line of `text`, in inches."""
    font = FontProperties(size=FONT_SIZE)
    line_sizes = (
        text_to_path.get_text_width_height_descent(line, font, False) for line in text.split("\n")
    )
    return max(line_size[0] for line_size in line_sizes) / 72


def to_float_array(values: Sequence[float | None]) -> Any:
    return np.array(values, dtype=float)


def _get_tick_labels(axis: Any) -> list[str]:
    return axis.get_major_formatter().format_ticks(axis.get_majorticklocs())


def _count_lines(label: str) -> int:
    return label.count("\n") + 1 if label else 0
