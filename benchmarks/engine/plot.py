"""Ratios to llama.cpp as bars: a panel for each workload, and a row for each model and format."""

from collections.abc import Mapping
from html import escape

COLOURS = {"bf16": "#6b7fd7", "wint8": "#1f9e89", "wint4": "#e08e2b"}
LABELS, PANEL, ROW, TOP, GAP = 130, 230, 22, 52, 10


def draw(ratios: Mapping[tuple[str, str], Mapping[str, tuple[float, float]]], threads: int, peers: list[str]) -> str:
    """An SVG image of our ratio and the fastest peer's, by model and weights, and then by workload."""
    caption = f"Tokens/s on {threads} threads, as multiples of llama.cpp's. ◆ is the fastest of {', '.join(peers)}."
    workloads, models = list(next(iter(ratios.values()))), list(dict.fromkeys(model for model, _ in ratios))
    unit = (PANEL - 50) / max(max(pair) for row in ratios.values() for pair in row.values())
    width, bottom = LABELS + PANEL * len(workloads), TOP + ROW * len(ratios) + GAP * (len(models) - 1)
    shapes = [f'<rect width="{width}" height="{bottom + 28}" rx="6" fill="#fff"/>', _text(12, 22, caption)]
    for index, ((model, weights), row) in enumerate(ratios.items()):
        y = TOP + ROW * index + GAP * models.index(model)
        shapes.append(_text(12, y + 14, f"{model} {weights}"))
        for panel, (ratio, peer) in enumerate(row.values()):
            x = LABELS + PANEL * panel
            shapes.append(f'<rect x="{x}" y="{y}" width="{ratio * unit:.0f}" height="18" fill="{COLOURS[weights]}"/>')
            shapes.append(f'<path d="M{x + peer * unit:.0f} {y + 4}l5 5-5 5-5-5z" stroke="#fff"/>')
            shapes.append(_text(x + max(ratio, peer + 0.1) * unit + 5, y + 14, f"{ratio:.1f}×"))
    for panel, name in enumerate(workloads):
        x = LABELS + PANEL * panel
        shapes.append(f'<path d="M{x + unit:.0f} {TOP - 3}V{bottom + 2}" stroke="#222" stroke-dasharray="3 2"/>')
        shapes += (
            _text(x, TOP - 8, name, 'font-weight="bold"'),
            _text(x + unit, bottom + 17, "llama.cpp", 'text-anchor="middle"'),
        )
    size = f'viewBox="0 0 {width} {bottom + 28}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'
