"""HTML fragments for the report page. All text is escaped, except the data cells of a table."""

import base64
from collections.abc import Callable, Iterable, Mapping
from html import escape

from cobaya_dali.report.summary.labels import get_figure_label
from cobaya_dali.report.text.tables import TextTable

# The font size, in points, at which labels are outlined before they are scaled to the text.
LABEL_FONT_SIZE = 100
# The size of a label's font relative to the surrounding text.
LABEL_SCALE = 1.15
# On a narrow screen, a table with more columns than this is displayed as a list of rows.
MAX_NARROW_COLUMNS = 3
# A text cell with more characters than this may wrap.
MAX_UNWRAPPED_LENGTH = 16
# The SVG command for each of Matplotlib's path codes. Any other code closes the path.
_SVG_COMMANDS = {1: "M", 2: "L", 3: "Q", 4: "C"}

type TextRenderer = Callable[[str], str]


def render_section(heading: str, *fragments: str) -> str:
    """Return a heading followed by HTML `fragments`, or an empty string if those are all empty."""
    return "\n".join([f"<h2>{escape(heading)}</h2>", *fragments]) if any(fragments) else ""


def render_paragraph(text: str) -> str:
    """Return a paragraph, or an empty string if `text` is empty."""
    return f"<p>{escape(text)}</p>" if text else ""


def render_banner(grade: str, headline: str, text: str) -> str:
    """Return a box in the color of `grade`, which is 'valid', 'borderline' or 'invalid'."""
    content = f"<p><strong>{escape(headline)}</strong></p>{render_paragraph(text)}"
    return f'<div class="verdict {escape(grade)}">{content}</div>'


def render_headed_list(heading: str, lines: Iterable[str]) -> str:
    """Return a subheading followed by a bulleted list."""
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<h3>{escape(heading)}</h3>" + (f"<ul>{items}</ul>" if items else "")


def render_definition_list(entries: Iterable[tuple[str, str]]) -> str:
    """Return a definition list of (name, value) `entries`."""
    items = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in entries)
    return f"<dl>{items}</dl>"


def render_image(description: str, png: bytes | None) -> str:
    """Return an image embedded as a data URL, or an empty string if `png` is None."""
    if png is None:
        return ""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def render_table(
    table: TextTable, render_name: TextRenderer, render_header: TextRenderer = escape
) -> str:
    """Return an HTML table, or an empty string if `table` is empty.

    `render_name` converts the first cell of each row to HTML, and `render_header` each header.
    The other cells must be HTML already.
    """
    if not table:
        return ""
    headers, *rows = table
    body = ""
    for name, *cells in rows:
        row_html = f"<td>{render_name(name)}</td>"
        for header, cell in zip(headers[1:], cells):
            may_wrap = len(cell) > MAX_UNWRAPPED_LENGTH and cell[0].isalpha()
            cell_class = ' class="words"' if may_wrap else ""
            row_html += f'<td{cell_class} data-title="{escape(header)}">{cell}</td>'
        body += f"<tr>{row_html.replace(' +- ', ' &plusmn; ')}</tr>\n"
    header_html = "".join(f"<th>{render_header(header)}</th>" for header in headers)
    table_class = ' class="wide"' if len(headers) > MAX_NARROW_COLUMNS else ""
    return f"<table{table_class}>\n<tr>{header_html}</tr>\n{body}</table>"


def create_label_renderer(names: Iterable[str], labels: Mapping[str, str]) -> TextRenderer:
    """Return a function that typesets the labels of `names`, and escapes any other text."""
    svg_by_name = {name: _render_label(name, labels) for name in names}
    return lambda name: svg_by_name.get(name) or escape(name)


def _render_label(name: str, labels: Mapping[str, str]) -> str:
    """Return a label's glyph outlines as inline SVG, which needs neither scripts nor fonts."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath

    font = FontProperties(math_fontfamily="cm")
    path = TextPath((0, 0), f"${get_figure_label(name, labels)}$", LABEL_FONT_SIZE, font)
    if not len(path.vertices):
        return escape(name)
    outline = ""
    for coordinates, code in path.iter_segments(simplify=False):
        if code in _SVG_COMMANDS:
            outline += _SVG_COMMANDS[int(code)] + " ".join(f"{x:.1f}" for x in coordinates)
        else:
            outline += "Z"
    left, bottom = path.vertices.min(axis=0)
    right, top = path.vertices.max(axis=0)
    width = right - left
    height = top - bottom
    em = LABEL_FONT_SIZE / LABEL_SCALE
    return (
        f'<svg role="img" viewBox="{left:.0f} {-top:.0f} {width:.0f} {height:.0f}" style="width:'
        f'{width / em:.2f}em;height:{height / em:.2f}em;vertical-align:{bottom / em:.2f}em">'
        f'<title>{escape(name)}</title><path transform="scale(1 -1)" d="{outline}"/></svg>'
    )
