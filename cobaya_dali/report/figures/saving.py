"""Saving of figures as PNG and PDF files."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from cobaya_dali.io.atomic import open_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The resolution of PNG files, in dots per inch.
DPI = 130
# The margin around a figure without a layout engine, in inches. It is Matplotlib's default.
PADDING_INCHES = 0.1


def save_figure(figure: Figure, stem: str | Path) -> bytes:
    """Write `stem`.png and `stem`.pdf, and return the content of the PNG file."""
    # Lay out or measure the figure once, since savefig would draw it twice for each format.
    bounding_box = None
    layout_engine = figure.get_layout_engine()
    if layout_engine:
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    else:
        bounding_box = figure.get_tightbbox().padded(PADDING_INCHES)
    buffers = {extension: io.BytesIO() for extension in ("png", "pdf")}
    for extension, buffer in buffers.items():
        figure.savefig(buffer, format=extension, dpi=DPI, bbox_inches=bounding_box)
        with open_atomically(f"{stem}.{extension}") as stream:
            stream.write(buffer.getvalue())
    return buffers["png"].getvalue()
