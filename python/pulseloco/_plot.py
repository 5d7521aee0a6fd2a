"""Draws the report of `pulseloco status`: who took part when, and the metrics."""

import functools
import io
import itertools
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

Json = dict[str, Any]

_COLORS = ["#2f6fb5", "#e8912d", "#2a9d78", "#8e62b8", "#3fb0d1", "#a9744f", "#d97fb2", "#8a9a2b"]
_INK, _GRAY, _FAINT, _RED = "#24292f", "#6a737d", "#e6e8eb", "#d1342f"
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,
    "text.color": _INK,
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.color": _GRAY,
    "ytick.color": _GRAY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("top", "left", "right")},
}
_MARKS: dict[str, Json] = {
    "joined": {"marker": ">", "color": _INK, "markersize": 8, "markeredgecolor": "white"},
    "left or finished": {"marker": "s", "color": _INK, "markersize": 7, "markeredgecolor": "white"},
    "last heard from": {"marker": "X", "color": _RED, "markersize": 10, "markeredgecolor": "white"},
}
_ABSENCE: Json = {"color": _RED, "linestyle": (0, (1, 2.2)), "linewidth": 1.5}
_MOST_METRICS = 64
_LONGEST_LABEL = 40


@functools.cache
def _font_with(character: str) -> str | None:
    usual = font_manager.findfont("DejaVu Sans")
    if font_manager.get_font(usual).get_char_index(ord(character)):
        return "DejaVu Sans"
    for font in font_manager.fontManager.ttflist:
        if font.name.startswith("Last Resort") or font.style != "normal":
            continue
        try:
            if font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except (OSError, RuntimeError):  # it has been removed, or has only bitmaps
            continue
    return None


def _label(name: str) -> str:
    """Escape what cannot be seen, or what no font has."""
    text = "".join(x if x.isprintable() and _font_with(x) else ascii(x)[1:-1] for x in name)
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _duration(seconds: float) -> tuple[int, str]:
    """The unit in which to show it."""
    units = [(86400, "days"), (3600, "hours"), (60, "minutes")]
    return next((each for each in units if seconds >= 3 * each[0]), (1, "seconds"))


class _Clock:
    """Places times and rounds on the axis, from which the run's long standstills are cut."""

    def __init__(self, status: Json) -> None:
        rounds = status["rounds"]
        numbers = np.array([each["round"] for each in rounds], float)
        times = np.maximum.accumulate(np.array([each["time"] or 0 for each in rounds], float))
        # Times are whole seconds, so the rounds of one second are spread over it.
        for second in np.unique(times):
            same = np.flatnonzero(times == second)
            times[same] += (np.arange(len(same)) + 1) / len(same)
        processes = [each for site in status["sites"] for each in site["processes"]]
        noted = [each["joined_time"] for each in processes if each["joined_time"]]
        self._times = np.unique([*times, *noted] or [0.0])
        gaps = np.diff(self._times)
        # In a long run, the usual gap is that between the report's evenly spaced rounds.
        usual = np.quantile(gaps, 0.95, method="lower") if len(gaps) else 0
        is_cut = gaps > max(120, 50 * usual)
        shown = np.where(is_cut, max(gaps[~is_cut].sum() / 25, 1), gaps)
        self._unit, self.unit_name = _duration(shown.sum())
        self._places = np.concatenate([[0], np.cumsum(shown)]) / self._unit
        self.end = max(float(self._places[-1]), 1 / self._unit)
        self.cuts = [(*self._places[i : i + 2], gaps[i]) for i in np.flatnonzero(is_cut)]
        self._numbers = np.concatenate([[0], numbers])
        self._ends = np.concatenate([[0], np.interp(times, self._times, self._places)])

    def at_time(self, time: float) -> float:
        return float(np.interp(time, self._times, self._places))

    def at_round(self, number: float) -> float:
        return float(np.interp(number, self._numbers, self._ends))

    def seconds_between(self, first: int, last: int) -> float:
        return (self.at_round(last) - self.at_round(first)) * self._unit


class _Turn(NamedTuple):
    """A site's part in a round."""

    round: int
    before: int  # the round before it in the report, which may have only some of them
    missed: int  # how many of the report's rounds have closed since the site's last turn
    update: Json


def _turns_by_site(status: Json) -> dict[str, list[_Turn]]:
    turns: dict[str, list[_Turn]] = {site["name"]: [] for site in status["sites"]}
    last: dict[str, int] = {}
    before = 0
    for index, each in enumerate(status["rounds"]):
        for update in each["updates"]:
            missed = index - 1 - last.get(update["site"], -1)
            turns[update["site"]].append(_Turn(each["round"], before, missed, update))
            last[update["site"]] = index
        before = each["round"]
    return turns


def _stretches(turns: Iterable[_Turn], clock: _Clock) -> list[list[_Turn]]:
    """Split a site's turns where it was away. A slow site misses some rounds without being so."""
    stretches: list[list[_Turn]] = []
    for turn in turns:
        last = stretches[-1][-1] if stretches else None
        if last and last.update["process"] == turn.update["process"]:
            pace = clock.seconds_between(last.round, turn.round) / (turn.round - last.round)
            if turn.missed <= 2 + 3 * (last.update["step_seconds"] or 0) / max(pace, 1e-9):
                stretches[-1].append(turn)
                continue
        stretches.append([turn])
    return stretches


class _Lane(NamedTuple):
    site: Json
    color: str
    stretches: list[list[_Turn]]


def _draw_lane(axes: Axes, row: int, lane: _Lane, clock: _Clock, quickest: float) -> None:
    def mark(kind: str, place: float) -> None:
        axes.plot(place, row, **_MARKS[kind], zorder=4, clip_on=False)

    processes = lane.site["processes"]
    joins = [
        max(clock.at_time(each["joined_time"] or 0), clock.at_round(each["joined_round"] or 0))
        for each in processes
    ]
    for process, joined, replaced in zip(processes, joins, [*joins[1:], None], strict=True):
        own = [x for x in lane.stretches if x[0].update["process"] == process["process"]]
        reached = joined
        for turns in own:
            ends = [clock.at_round(each.round) for each in turns]
            start = min(ends[0], joined if turns is own[0] else clock.at_round(turns[0].before))
            axes.plot([reached, start], [row, row], **_ABSENCE)
            steps = [each.update["step_seconds"] or quickest for each in turns]
            half = 0.36 * np.clip([quickest / each for each in [steps[0], *steps]], 0.1, 1)
            band = [start, *ends], row - half, row + half
            axes.fill_between(*band, step="pre", color=lane.color, linewidth=0, zorder=2)
            reached = ends[-1]
        mark("joined", joined)
        state = lane.site["state"] if replaced is None else "silent"
        if process["left_time"] or state in ("left", "finished"):
            mark("left or finished", max(reached, clock.at_time(process["left_time"] or 0)))
        elif state == "silent":
            mark("last heard from", reached)
            axes.plot([reached, clock.end if replaced is None else replaced], [row] * 2, **_ABSENCE)


def _draw_sites(axes: Axes, lanes: list[_Lane], clock: _Clock) -> None:
    paces = [[x.update["step_seconds"] for x in itertools.chain(*lane.stretches)] for lane in lanes]
    usual = [float(np.median(known)) for each in paces if (known := list(filter(None, each)))]
    for row, lane in enumerate(lanes):
        _draw_lane(axes, row, lane, clock, min(usual, default=1))
        state, steps = lane.site["state"], lane.site["inner_steps"]
        axes.annotate(
            f"{state}, {steps:,} steps",
            (1, row),
            (8, 0),
            axes.get_yaxis_transform(),
            "offset points",
            color=_RED if state == "silent" else _GRAY,
            verticalalignment="center",
        )
    axes.set_yticks(range(len(lanes)), [_label(lane.site["name"]) for lane in lanes])
    for label, lane in zip(axes.get_yticklabels(), lanes, strict=True):
        label.set(color=lane.color, fontsize=11, fontweight="bold")
    axes.set_ylim(max(len(lanes), 1) - 0.4, -0.6)
    axes.grid(False, axis="y")


def _draw_metric(axes: Axes, name: str, lanes: list[_Lane], clock: _Clock) -> None:
    for lane, turns in ((each, x) for each in lanes for x in each.stretches):
        points = [
            (clock.at_round(each.round), float(value))
            for each in turns
            # Larger values overflow in matplotlib's scaling.
            if abs(value := each.update["metrics"].get(name, math.inf)) < 1e150
        ]
        if points:
            marker = "." if len(points) < 8 else ""
            axes.plot(*zip(*points, strict=True), color=lane.color, linewidth=1.4, marker=marker)
    axes.set_title(_label(name), loc="left", fontsize=11, fontweight="bold")
    axes.locator_params(axis="y", nbins=4)


def _add_legend(figure: Figure) -> None:
    handles = [
        Patch(color="#9aa4af", label="training (thinner is slower)"),
        Line2D([], [], **_ABSENCE, label="silent"),
        *(Line2D([], [], **style, linestyle="", label=kind) for kind, style in _MARKS.items()),
    ]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=len(handles),
        frameon=False,
        labelcolor=_GRAY,
        handlelength=1.6,
    )


def _make_figure(status: Json, metrics: list[str]) -> Figure:
    clock, turns = _Clock(status), _turns_by_site(status)
    sites = sorted(status["sites"], key=lambda site: site["processes"][0]["joined_round"] or 0)
    lanes = [
        _Lane(site, color, _stretches(turns[site["name"]], clock))
        for site, color in zip(sites, itertools.cycle(_COLORS))
    ]
    shown = metrics[:_MOST_METRICS]
    heights = [min(0.3 + (0.42 if len(lanes) < 16 else 0.22) * len(lanes), 60)] + [1.6] * len(shown)
    figure = Figure(figsize=(10, sum(heights) + 0.4 * len(shown) + 1.4))
    figure.set_layout_engine("constrained", w_pad=0.15, h_pad=0.08)
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    _draw_sites(panels[0], lanes, clock)
    title = f"{len(lanes)} site{'s' * (len(lanes) != 1)}, round {status['round']:,}, "
    title += f"outer step {status['outer_step']:,}" + " (ended)" * status["has_ended"]
    if len(shown) < len(metrics):
        title += f"; {len(shown)} of {len(metrics)} metrics"
    panels[0].set_title(title, loc="left", fontsize=11, fontweight="bold")
    for axes, name in zip(panels[1:], shown, strict=True):
        _draw_metric(axes, name, lanes, clock)
    for start, end, seconds in clock.cuts:
        unit, unit_name = _duration(seconds)
        for axes in panels:
            axes.axvspan(start, end, color=_FAINT, linewidth=0, zorder=3)
        panels[-1].text(
            (start + end) / 2,
            0.5,
            f"{seconds / unit:.0f} {unit_name} cut",
            transform=panels[-1].get_xaxis_transform(),
            **{"rotation": 90, "ha": "center", "va": "center", "color": _GRAY, "zorder": 5},
        )
    panels[-1].set(xlim=(-0.015 * clock.end, 1.015 * clock.end), xlabel=clock.unit_name)
    _add_legend(figure)
    return figure


def draw(status: Json, path: str) -> None:
    """Write the picture in the format that the path's suffix names, whole or not at all."""
    values: dict[str, set[float]] = {}
    for update in (update for each in status["rounds"] for update in each["updates"]):
        for name, value in update["metrics"].items():
            values.setdefault(name, set()).add(value)
    # DiLoCoMixin records max_steps only so that sites notice if theirs differ.
    metrics = [name for name, each in values.items() if name != "max_steps" or len(each) > 1]
    characters = set().union(*metrics, *(site["name"] for site in status["sites"]))
    fonts = ["DejaVu Sans", *sorted({_font_with(each) or "DejaVu Sans" for each in characters})]
    picture = io.BytesIO()
    with (
        matplotlib.style.context(["default", _STYLE | {"font.family": fonts}]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # nothing that the command's user could act on
        _make_figure(status, metrics).savefig(picture, format=path.rpartition(".")[2], dpi=150)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".pulseloco-plot-{os.getpid()}")
    try:
        with draft.open("xb") as file:
            file.write(picture.getvalue())
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error.strerror}") from None
