"""Bars in SVG, for each workload and sync mode: planbus, the baseline and each durable peer at its best."""

from html import escape

from results import Results
from tables import number
from targets import TARGETS, Target, competitors, figure

_COLOURS = {"planbus": "#0b62c4", "bare nats-py": "#a9c9ee"}
_PEER, _INK = "#98a0a8", "#1f2328"
_PANEL_W, _PANEL_H, _LABEL_W, _BAR_W, _ROW_H, _MARGIN = 440, 165, 100, 260, 22, 16


def _bars(results: Results, target: Target) -> dict[str, float]:
    suffix = ", fsync" if target.fsync else ""
    found = [(name, figure(results, name + suffix, target.workload)) for name in _COLOURS]
    found += [
        (row.name.split(",")[0], figure(results, row.label, target.workload)) for row in competitors(target)
    ]
    better, bars = max if target.workload == "throughput" else min, dict[str, float]()
    for name, value in found:
        if value is not None:
            bars[name] = better(value, bars.get(name, value))
    return bars


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(bars: dict[str, float], title: str, note: str, x: int, y: int) -> list[str]:
    parts = [_text(x, y + 14, title, 'font-weight="bold"'), _text(x, y + 30, note, 'font-size="11"')]
    for index, (name, value) in enumerate(bars.items()):
        top, left, width = y + 40 + index * _ROW_H, x + _LABEL_W, value / max(bars.values()) * _BAR_W
        colour = _COLOURS.get(name, _PEER)
        parts += [
            _text(left - 8, top + 13, name, 'text-anchor="end"'),
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="16" fill="{colour}"/>',
            _text(left + width + 6, top + 13, number(value)),
        ]
    return parts


def svg(results: Results) -> str:
    shown = [target for target in TARGETS if target.workload != "recovery"]
    parts = []
    for index, target in enumerate(shown):
        title = next(each.title for each in shown if each.workload == target.workload)
        note = f"{target.unit}; {'more' if target.workload == 'throughput' else 'less'} is better"
        x, y = _MARGIN + index % 2 * _PANEL_W, _MARGIN + index // 2 * _PANEL_H
        parts += _panel(_bars(results, target), f"{title}, with fsync" if target.fsync else title, note, x, y)
    width, height = 2 * _PANEL_W + _MARGIN, len(shown) // 2 * _PANEL_H + _MARGIN
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13" fill="{_INK}">'
    )
    ground = '<title>planbus beside its durable peers</title><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, ground, *parts, "</svg>\n"])
