"""A round as an SVG: its calls from top to bottom, with what repeats drawn once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from specc.tools.inspection.calls import OutlinedCall

_ROW, _BOX_LEFT, _BOX_WIDTH, _WIDTH = 22, 150, 470, 720
_LONGEST_PERIOD = 256
_COLOURS = {False: "#dbeafe", True: "#fde8c8"}  # by whether a call is the drafter's


@dataclass(frozen=True)
class Run:
    """`times` copies of the `length` calls from `start` on."""

    start: int
    length: int
    times: int


def runs(labels: Sequence[object]) -> Iterator[Run]:
    start = 0
    while start < len(labels):
        best = Run(start, 1, 1)
        for length in range(1, min(_LONGEST_PERIOD, (len(labels) - start) // 2) + 1):
            end = start + length
            while end < len(labels) and labels[end] == labels[end - length]:
                end += 1
            times = (end - start) // length
            if length * (times - 1) > best.length * (best.times - 1):
                best = Run(start, length, times)
        yield best
        start += best.length * best.times


def draw(title: str, entries: Mapping[str, Sequence[OutlinedCall]]) -> str:
    parts, top = [_text(10, 20, title, 'font-weight="bold"')], 56
    for left, (is_drafting, name) in zip(
        (_BOX_LEFT, _BOX_LEFT + 200), ((False, "target"), (True, "drafter")), strict=True
    ):
        parts += [_box(left, 30, 14, _COLOURS[is_drafting]), _text(left + 20, 43, name)]
    for name, calls in entries.items():
        parts.append(_text(10, top + 14, f"{name}: {len(calls)} calls", 'font-weight="bold"'))
        drawn, top = _entry(calls, top + _ROW)
        parts += drawn
    size = f'width="{_WIDTH}" height="{top + 10}" font-family="monospace" font-size="12"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', background, *parts, "</svg>\n"])


def _entry(calls: Sequence[OutlinedCall], top: int) -> tuple[list[str], int]:
    parts, middles = list[str](), list[int]()
    for run in runs([(each.label, each.drafting) for each in calls]):
        for i, call in enumerate(calls[run.start : run.start + run.length]):
            y = top + i * _ROW
            parts += [
                _box(_BOX_LEFT, y, _BOX_WIDTH, _COLOURS[call.drafting]),
                _text(_BOX_LEFT + 6, y + 13, call.label),
            ]
        middles += [top + i * _ROW + 9 for i in range(run.length)] * run.times
        height, right = run.length * _ROW - 4, _BOX_LEFT + _BOX_WIDTH + 6
        if run.times > 1:
            parts.append(f'<path d="M{right} {top}h8v{height}h-8" fill="none" stroke="black"/>')
            parts.append(_text(right + 14, top + height // 2 + 4, f"{run.times} times"))
        top += run.length * _ROW
    edges = {(middles[source], middles[i]) for i, call in enumerate(calls) for source in call.reads}
    for start, end in sorted(edge for edge in edges if edge[0] < edge[1]):
        bend = _BOX_LEFT - min(6 * (end - start) ** 0.5 - 14, _BOX_LEFT + 30)
        curve = f"M{_BOX_LEFT} {start}C{bend:.0f} {start} {bend:.0f} {end} {_BOX_LEFT} {end}"
        parts.append(f'<path d="{curve}" fill="none" stroke="#64748b" stroke-opacity="0.6"/>')
    return parts, top


def _box(x: int, y: int, width: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="18" rx="3" fill="{colour}" stroke="#94a3b8"/>'


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    printable = "".join(each if each.isprintable() else "?" for each in text)
    return f'<text x="{x}" y="{y}" {attributes}>{escape(printable)}</text>'
