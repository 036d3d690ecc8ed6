"""Bars in SVG, for the busy workloads: planbus and each durable peer."""

from html import escape
from statistics import median

from results import Results
from rows import READS, WRITES
from tables import DURABLE_PEERS, WORKLOADS, number

_COLOURS = {WRITES: "#0b62c4", READS: "#a9c9ee"}
_PEER, _INK = "#98a0a8", "#1f2328"
_SHOWN = ["throughput", "chain", "fanout"]
_PANEL_W, _LABEL_W, _BAR_W, _ROW_H, _MARGIN = 230, 200, 170, 22, 16


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(results: Results, labels: list[str], workload: str, x: int) -> list[str]:
    title, unit = WORKLOADS[workload]
    note = f"{unit}; {'more' if workload == 'throughput' else 'less'} is better"
    parts = [
        _text(x, _MARGIN + 14, title, 'font-weight="bold"'),
        _text(x, _MARGIN + 30, note, 'font-size="11"'),
    ]
    bars = {label: median(values.values()) for label in labels if (values := results.values(label, workload))}
    for label, value in bars.items():
        top, width = _top(labels.index(label)), value / max(bars.values()) * _BAR_W
        parts += [
            f'<rect x="{x}" y="{top}" width="{width:.1f}" height="16" fill="{_COLOURS.get(label, _PEER)}"/>',
            _text(x + width + 6, top + 13, number(value)),
        ]
    return parts


def _top(line: int) -> int:
    return _MARGIN + 40 + line * _ROW_H


def svg(results: Results) -> str:
    labels = [label for label in (*_COLOURS, *DURABLE_PEERS) if any(results.taken(label, w) for w in _SHOWN)]
    parts = [
        _text(_LABEL_W, _top(line) + 13, label, 'text-anchor="end"') for line, label in enumerate(labels)
    ]
    for index, workload in enumerate(_SHOWN):
        parts += _panel(results, labels, workload, _LABEL_W + 8 + index * _PANEL_W)
    width, height = _LABEL_W + len(_SHOWN) * _PANEL_W + _MARGIN, _top(len(labels)) + _MARGIN
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13" fill="{_INK}">'
    )
    ground = '<title>planbus beside its durable peers</title><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, ground, *parts, "</svg>\n"])
