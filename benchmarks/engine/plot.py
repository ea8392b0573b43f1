"""Draws speed.py's results as an SVG bar chart, with a panel for each workload and a row for each model and format."""

from collections.abc import Mapping
from html import escape

COLOURS = {"bf16": "#6b7fd7", "wint8": "#1f9e89", "wint4": "#e08e2b"}
# Lengths in pixels.
LABEL_WIDTH = 130
PANEL_WIDTH = 230
MAX_BAR_WIDTH = PANEL_WIDTH - 50
ROW_HEIGHT = 22
HEADER_HEIGHT = 52
FOOTER_HEIGHT = 28
MODEL_GAP = 10

# By (model, weights) and then by workload: our speed and the fastest peer's, both as multiples of llama.cpp's.
Ratios = Mapping[tuple[str, str], Mapping[str, tuple[float, float]]]


def draw(ratios: Ratios, threads: int, peers: list[str]) -> str:
    """Returns the SVG image. A bar is our ratio, and a diamond is the fastest peer's."""
    caption = f"Tokens/s on {threads} threads, as multiples of llama.cpp's. ◆ is the fastest of {', '.join(peers)}."
    workloads = list(next(iter(ratios.values())))
    models = list(dict.fromkeys(model for model, _ in ratios))
    largest_ratio = max(max(pair) for row in ratios.values() for pair in row.values())
    scale = MAX_BAR_WIDTH / largest_ratio  # the width of a ratio of 1
    width = LABEL_WIDTH + PANEL_WIDTH * len(workloads)
    bottom = HEADER_HEIGHT + ROW_HEIGHT * len(ratios) + MODEL_GAP * (len(models) - 1)
    height = bottom + FOOTER_HEIGHT

    shapes = [f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>', _text(12, 22, caption)]
    for index, ((model, weights), row) in enumerate(ratios.items()):
        y = HEADER_HEIGHT + ROW_HEIGHT * index + MODEL_GAP * models.index(model)
        shapes.append(_text(12, y + 14, f"{model} {weights}"))
        for panel, (ratio, peer_ratio) in enumerate(row.values()):
            x = LABEL_WIDTH + PANEL_WIDTH * panel
            shapes.append(f'<rect x="{x}" y="{y}" width="{ratio * scale:.0f}" height="18" fill="{COLOURS[weights]}"/>')
            shapes.append(f'<path d="M{x + peer_ratio * scale:.0f} {y + 4}l5 5-5 5-5-5z" stroke="#fff"/>')
            shapes.append(_text(x + max(ratio, peer_ratio + 0.1) * scale + 5, y + 14, f"{ratio:.1f}×"))
    for panel, workload in enumerate(workloads):
        x = LABEL_WIDTH + PANEL_WIDTH * panel
        baseline = f"M{x + scale:.0f} {HEADER_HEIGHT - 3}V{bottom + 2}"
        shapes.append(f'<path d="{baseline}" stroke="#222" stroke-dasharray="3 2"/>')
        shapes.append(_text(x, HEADER_HEIGHT - 8, workload, 'font-weight="bold"'))
        shapes.append(_text(x + scale, bottom + 17, "llama.cpp", 'text-anchor="middle"'))
    attributes = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'
