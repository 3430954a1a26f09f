"""A study's plot as inline SVG. As in an audit's charts, it holds only numbers and fixed words."""

import math
from collections.abc import Mapping

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from netmark.report import charts, rendering, words
from netmark.report.studies.views import BITS, COST, RECALL, Plot

_COLOURS = ("#1f5fa8", "#e08a00", "#1b8a5a", "#c4372f", "#8456b8", "#7a5230", "#d668a8", "#27a9c4", "#55606e")
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def symbol(number: int) -> str:
    return _MARKERS[_marker(number)]


def draw(plot: Plot, styles: Mapping[str, int]) -> Markup:
    places = plot.places
    with matplotlib.style.context(charts.STYLE, after_reset=True):
        figure = Figure(figsize=(3.5, 2.3))
        axes = figure.add_axes((0.14, 0.11, 0.81, 0.77))
        low, high = plot.scale.bounds
        for name, line in plot.lines.items():
            ink = colour(styles[name])
            axes.plot(list(line), [each.mean for each in line.values()], marker=_marker(styles[name]), c=ink, lw=1.2)
            if spans := [(at, each.mean, each.margin) for at, each in line.items() if each.margin]:
                starts = [max(mean - margin, -math.inf if low is None else low) for _, mean, margin in spans]
                ends = [min(mean + margin, math.inf if high is None else high) for _, mean, margin in spans]
                axes.vlines([at for at, _, _ in spans], starts, ends, ink, linewidth=3, alpha=0.25)
        axes.set_title(plot.scale.title, loc="left")
        if plot.axis in ("triggers", "learning rate") or plot.axis.startswith("points"):
            axes.set_xscale("log")
        if len(places) <= 6:
            axes.set_xticks(places)
        elif axes.get_xscale() == "linear":
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(lambda at, _: words.stage(round(at, 12) + 0.0, plot.axis))
        if plot.scale == RECALL:
            axes.set(ylim=(-5, 105), yticks=[0, 25, 50, 75, 100])
        elif plot.scale == BITS:
            axes.set_yscale("symlog", linthresh=10, linscale=0.7)
            axes.set_ylim(-1, 1.6 * max(10, axes.dataLim.ymax))
        else:
            least, most = axes.get_ylim()
            if plot.scale == COST:  # a few test images either way must not look like a trend
                axes.set_ylim(min(least, -0.25), max(most, 0.5))
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        return rendering.svg(figure)


def _marker(number: int) -> str:
    return list(_MARKERS)[number % len(_MARKERS)]
