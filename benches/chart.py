"""Draws the sustained figures as an SVG bar chart."""

from html import escape
from pathlib import Path

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 110, 440, 22


def draw(groups: dict[str, dict[str, float]], path: Path) -> None:
    """Each group has a scale of its own."""
    shapes, y = [], 0
    for title, rates in groups.items():
        y += ROW_HEIGHT + 8
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(title)}: runs a second</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += ROW_HEIGHT
            width, colour = rate / max(rates.values()) * BAR_WIDTH, "#1f6feb" if name == "nscell" else "#afb8c1"
            shapes += [
                f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABEL_WIDTH}" y="{y - 13}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{LABEL_WIDTH + width + 6:.0f}" y="{y}">{rate:,.0f}</text>',
            ]
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 70}" height="{y + ROW_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
