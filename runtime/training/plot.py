"""The loss plot, as SVG."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from acdc.runtime.training.history import History

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 610, 40, 310
_POINTS = 400
_COLOURS = {"training": "#0072b2", "validation": "#d55e00"}

Points = Sequence[tuple[float, float]]


def svg(history: History) -> str:
    """Returns the plot of the losses. Each point of a long run is the mean of several steps."""
    steps = len(history.losses)
    groups = np.array_split(np.arange(steps), min(steps, _POINTS))
    losses = np.array(history.losses)
    held_out = [(epoch.step, epoch.validation_loss) for epoch in history.epochs]
    curves: dict[str, Points] = {
        "training": [(group.mean() + 1, losses[group].mean()) for group in groups],
        "validation": [(x, y) for x, y in held_out if y is not None],
    }
    heights = [y for points in curves.values() for _, y in points]
    x_ticks, to_x = _axis(0, steps, _LEFT, _RIGHT, least=1)
    y_ticks, to_y = _axis(min(heights), max(heights), _BOTTOM, _TOP, least=0)
    parts = ['<title>Loss by step</title><rect width="640" height="360" fill="white"/>']
    for y in y_ticks:
        parts.append(f'<path d="M{_LEFT} {to_y(y):.1f}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, to_y(y) + 4, f"{y:.5g}", "end"))
    parts += [_text(to_x(x), _BOTTOM + 18, f"{x:.0f}", "middle") for x in x_ticks]
    parts += [_text(340, _BOTTOM + 38, "step", "middle"), _text(_LEFT - 8, 22, "loss", "end")]
    for index, (name, points) in enumerate(item for item in curves.items() if item[1]):
        colour, placed = _COLOURS[name], [(to_x(x), to_y(y)) for x, y in points]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        if len(placed) <= 50:
            parts += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>' for x, y in placed
            ]
        parts.append(_text(_RIGHT - 160 + 80 * index, 22, name, "start", colour))
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif"'
    return "\n".join([f'<svg {head} font-size="12">', *parts, "</svg>\n"])


def _axis(
    low: float, high: float, start: int, end: int, least: float
) -> tuple[list[float], Callable[[float], float]]:
    """Round ticks that cover a range, and the position of a number among them."""
    rough = ((high - low) or abs(high) or 1) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = max(next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough), least)
    first = math.floor(low / gap)
    ticks = [gap * n for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]
    return ticks, lambda x: start + (end - start) * (x - ticks[0]) / (ticks[-1] - ticks[0])


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#333") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
