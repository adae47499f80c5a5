"""A step as an SVG picture: a row for each stream, and below those of a device, its memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from monarch_hpc.simulator.cohorts import Cohort, TraceEvent
from monarch_hpc.simulator.timeline import Step
from monarch_hpc.simulator.views.report import duration
from monarch_hpc.simulator.views.traces import device_name

_COLORS = {"compute": "#3b75af", "communication": "#ef8636", "waiting": "#d0d0d0", "memory": "#8fc48f"}
_LEFT, _WIDTH, _ROW, _MOST_DEVICES = 200, 700, 22, 16


def draw(step: Step, grouped: bool) -> str:
    scale, y = _WIDTH / (step.length or 1), 2 * _ROW
    shapes = [_text(_LEFT + _WIDTH, 16, duration(step.length / 1e9), "end"), _text(_LEFT, 16, "0")]
    for index, (name, color) in enumerate(_COLORS.items()):
        x = _LEFT + 110 + 125 * index
        shapes += [f'<rect x="{x}" y="6" width="12" height="12" fill="{color}"/>', _text(x + 16, 16, name)]
    for cohort in step.cohorts[:_MOST_DEVICES]:
        for stream in sorted(cohort.clocks):
            shapes.append(_text(_LEFT - 8, y, f"{device_name(cohort, grouped)}, {stream[1]}", "end"))
            shapes += _bars([event for event in cohort.events if event.stream == stream], scale, y - 14)
            y += _ROW
        shapes += _memory(cohort, scale, y + 4)
        y += _ROW + 10
    if step.cohorts[_MOST_DEVICES:]:
        shapes.append(_text(_LEFT, y, f"The trace has {len(step.cohorts) - _MOST_DEVICES} more devices."))
    size = f'width="{_LEFT + _WIDTH + 10}" height="{y + 6}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _bars(events: Sequence[TraceEvent], scale: float, y: int) -> Iterator[str]:
    """Events of one activity that touch become one bar."""
    bars: list[TraceEvent] = []
    for event in events:
        if bars and bars[-1].activity == event.activity and (event.start - bars[-1].end) * scale < 0.2:
            bars[-1] = bars[-1]._replace(end=event.end)
        else:
            bars.append(event)
    for bar in bars:
        place = f'x="{_LEFT + bar.start * scale:.2f}" y="{y}" width="{(bar.end - bar.start) * scale:.2f}"'
        yield f'<rect {place} height="{_ROW - 4}" fill="{_COLORS[bar.activity]}"/>'


def _memory(cohort: Cohort, scale: float, bottom: int) -> list[str]:
    highest: dict[int, int] = {}
    latest: dict[int, int] = {}
    for change, level in cohort.levels():
        column = min(round(change.time * scale), _WIDTH)
        highest[column], latest[column] = max(highest.get(column, 0), level), level
    peak = max(highest.values(), default=0)

    def height(level: int) -> str:
        return f"V{bottom - (_ROW - 4) * level / (peak or 1):.1f}"

    path = "".join(f"H{_LEFT + column}{height(highest[column])}{height(latest[column])}" for column in highest)
    area = f'<path d="M{_LEFT} {bottom}{path}H{_LEFT + _WIDTH}V{bottom}Z" fill="{_COLORS["memory"]}"/>'
    return [_text(_LEFT - 8, bottom - 4, f"peak {peak / 1e6:,.1f} MB", "end"), area]
