"""The bar chart of docs/performance.md."""

from html import escape
from typing import NamedTuple

_TITLE = "Client CPU per run, as a multiple of a bare httpx loop. Shorter is better."
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _ROW = 400, 150, 190, 20


class Bar(NamedTuple):
    label: str
    value: float
    highlighted: bool


def draw(panels: dict[str, list[Bar]]) -> str:
    """An SVG of two panels to a row, all on one scale."""
    scale = _LONGEST_BAR / max(bar.value for bars in panels.values() for bar in bars)
    panel_height = (max(map(len, panels.values())) + 2) * _ROW
    width, height = 2 * _PANEL_WIDTH, 40 + (len(panels) + 1) // 2 * panel_height
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        f"<title>{_TITLE}</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-size="14">{_TITLE}</text>',
    ]
    for number, (title, bars) in enumerate(panels.items()):
        left, top = number % 2 * _PANEL_WIDTH + _LABEL_WIDTH, 56 + number // 2 * panel_height
        lines.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(title)}</text>')
        for row, bar in enumerate(bars, 1):
            y, length = top + row * _ROW, bar.value * scale
            colour = "#0969da" if bar.highlighted else "#afb8c1"
            lines += [
                f'<text x="{left - 6}" y="{y}" text-anchor="end">{escape(bar.label)}</text>',
                f'<rect x="{left}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{left + length + 5:.1f}" y="{y}">{bar.value:.1f}x</text>',
            ]
    return "\n".join([*lines, "</svg>", ""])
