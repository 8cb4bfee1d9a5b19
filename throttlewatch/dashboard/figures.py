"""Plotly figures, as plain data. Colours name the style sheet's variables, which the page fills in for its theme.

Plotly knows no time zones, so a chart's times all have one offset from UTC: the one that the page's zone has at the
chart's end. A wall clock would pass twice through the hour in which it is put back.
"""

import html
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from itertools import chain, groupby, pairwise
from typing import Any

from throttlewatch.advice.recommend import Advice
from throttlewatch.alerts.records import Alert, Chart
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope
from throttlewatch.dashboard.annotations import Annotation
from throttlewatch.dashboard.formatting import duration, visible
from throttlewatch.dashboard.view import View

Figure = dict[str, Any]

RATE_THRESHOLD = 0.25
_LANE_PIXELS, _MOST_LANES = 16, 4
_MOST_FLAGS, _MOST_LINES_OF_FLAG, _LONGEST_LINE = 60, 8, 90
_THRESHOLD_LINE = {"color": "var(--muted)", "width": 1, "dash": "4px,3px"}
_MARGIN = {"l": 48, "r": 10, "t": 6, "b": 44}
_LOG_ONLY_PATTERN = {"shape": "/", "size": 5, "solidity": 0.45, "fgcolor": "var(--log-only)", "bgcolor": "var(--card)"}


def timeline(data: dict[str, Any], view: View, height: int, brief: bool = False) -> Figure:
    """Rejections and, unless `brief`, the requests behind them, the rate beneath, and a lane for each fired rule."""
    place = _columns(data, view)
    has_rate = data["total"]["requests"] is not None and not brief
    traces = [_bars(place, "Requests", data["requests"], {"color": "var(--requests)"})] if has_rate else []
    traces.append(_bars(place, "Rejected", data["rejections"], {"color": "var(--rejected)"}))
    if data["total"]["log_only"]:
        marker = {"color": "var(--log-only)", "pattern": _LOG_ONLY_PATTERN}
        log_only = _bars(place, "Log-only", data["log_only"], marker)
        traces.append(log_only | {"base": data["rejections"], "customdata": data["log_only"]})
        traces[-1]["hovertemplate"] = "%{customdata:,}"
    if data["total"]["counted"] > data["total"]["rejections"]:
        traces.append(_line(data, view, "Counted in snapshots", data["counted"], "var(--text)", "dot"))

    lanes = list((data["spans"] or {}).items())[: 0 if brief else _MOST_LANES]
    top = 1 - (len(lanes) * _LANE_PIXELS + 4) / (height - _MARGIN["t"] - _MARGIN["b"]) if lanes else 1
    layout = _layout(view, height, data["step"], barmode="overlay")
    layout["yaxis"] = _axis(domain=[0.32 if has_rate else 0, top], tickformat="~s", **_whole_ticks(traces))
    if has_rate:
        rates = [("Rate", data["rate"], "var(--rejected)", "solid")]
        if data["total"]["log_only_rate"]:
            rates.append(("Log-only rate", data["log_only_rate"], "var(--log-only)", "dot"))
        traces += [_line(data, view, *rate) | {"yaxis": "y2", "hovertemplate": "%{y:.1%}"} for rate in rates]
        highest = max(value or 0 for _, values, _, _ in rates for value in values)
        layout["yaxis2"] = _axis(
            domain=[0, 0.24], tickformat=".0%", dtick=RATE_THRESHOLD, range=[0, max(highest * 1.08, 0.4)]
        )
        layout["xaxis"]["anchor"] = "y2"
        layout["shapes"].append(_threshold(RATE_THRESHOLD, "", "y2"))
    for index, (rule, spans) in enumerate(lanes):
        upper = 1 - index * (1 - top) / (len(lanes) + 0.25)
        lower = upper - (1 - top) / (len(lanes) + 0.25) * 0.86
        layout["shapes"].append(_bands(view, [(view.scope.start, view.scope.end)], lower, upper, "var(--sunken)"))
        layout["shapes"].append(_bands(view, spans, lower, upper, "var(--alert-lane)"))
        layout["annotations"].append(_lane_name(rule, (lower + upper) / 2))
    if data["rate_spans"] and not brief:
        layout["shapes"].append(_bands(view, data["rate_spans"], 0, top, "var(--alert-wash)"))
    return {"data": traces, "layout": layout}


def waits(data: dict[str, Any], view: View, height: int) -> Figure:
    """Shaded by the logarithm of the count, or one burst would wash out the rest."""
    used = [index for index, row in enumerate(data["counts"]) if any(row)]
    shown = slice(max(min(used[0], used[-1] - 3), 0), max(used[-1] + 1, 4))
    counts = data["counts"][shown]
    decades = max(math.log10(max(map(max, counts))), 1)
    powers = range(0, int(decades) + 1, 1 + int(decades) // 5)
    trace = {
        "type": "heatmap",
        "x": _axis_times(view, [*data["times"], data["times"][-1] + data["step"]]),
        "y": [_wait_name(low, high) for low, high in data["bins"][shown]],
        "z": [[round(math.log10(count), 3) if count else None for count in row] for row in counts],
        "customdata": counts,
        "zmin": 0,
        "zmax": decades,
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "hovertemplate": "%{customdata:,} asked to wait %{y}<br>%{x}<extra></extra>",
        "colorscale": [[0, "var(--heat-low)"], [0.55, "var(--heat-mid)"], [1, "var(--heat-high)"]],
        "colorbar": {
            "thickness": 8,
            "outlinewidth": 0,
            "xpad": 2,
            "tickvals": list(powers),
            "ticktext": [f"{10**power:,}" for power in powers],
        },
    }
    layout = _layout(view, height, data["step"], hovermode="closest")
    layout["yaxis"] = _axis(type="category", showgrid=False, automargin=True)
    layout["plot_bgcolor"] = "var(--sunken)"
    return {"data": [trace], "layout": layout}


def lag(data: dict[str, Any], view: View, height: int) -> Figure:
    bars = _bars(_columns(data, view), "Longest lag", data["seconds"], {"color": "var(--log-only)"})
    layout = _layout(view, height, data["step"], yaxis=_axis(ticksuffix=" s"))
    return {"data": [bars | {"hovertemplate": "%{y:,.2f} s"}], "layout": layout}


def alert(chart: Chart, fired: Alert, view: View, height: int) -> Figure:
    """What the rule measured, against its threshold, shaded while the alert fired."""
    is_ratio = chart.unit == "ratio"
    first, last = chart.times[0].timestamp(), chart.times[-1].timestamp()
    view = replace(view, scope=Scope(int(first), int(last) + 1))
    trace = {
        "type": "scatter",
        "name": html.escape(chart.title),
        "x": _axis_times(view, chart.times),
        "y": chart.values,
        "mode": "lines+markers" if len(chart.times) <= 90 else "lines",
        "marker": {"size": 4},
        "line": {"color": "var(--rejected)", "width": 2},
        "hovertemplate": "%{y:.1%}" if is_ratio else "%{y:,}",
    }
    highest = max(chart.threshold, *(value or 0 for value in [*chart.values, *chart.thresholds])) or 1
    layout = _layout(view, height, 0, dragmode=False)
    layout["xaxis"]["range"] = _axis_times(view, [first, last + (last - first) / 50 + 1])
    layout["yaxis"] = _axis(tickformat=".0%" if is_ratio else "~s", range=[0, highest * 1.12])
    ended = fired.resolved_at.timestamp() if fired.resolved_at else max(view.now, last)
    limit = f"{chart.threshold * 100:g}%" if is_ratio else f"{chart.threshold:,.12g}"
    layout["shapes"] = [_bands(view, [(fired.fired_at.timestamp(), ended)], 0, 1, "var(--alert-wash)")]
    if not chart.thresholds:
        layout["shapes"].append(_threshold(chart.threshold, f"threshold {limit}", "y"))
        return {"data": [trace], "layout": layout}
    moving = {"name": "Threshold", "y": chart.thresholds, "mode": "lines", "hovertemplate": "%{y:,.0f}"}
    return {"data": [trace, trace | moving | {"line": _THRESHOLD_LINE}], "layout": layout}


def demand(advice: Advice, view: View, height: int) -> Figure:
    """A bar for each candidate limit, of the keys that it is the first to admit. The slider colours those above it."""
    steps = advice.candidates()
    limits = [step.limit for step in steps]
    above = [advice.keys, *(step.at_most for step in steps)]
    counts = [before - after or None for before, after in pairwise(above)]
    spans = [f"{low + 1:,} to {high:,}" if low + 1 < high else f"{high:,}" for low, high in pairwise([0, *limits])]
    trace = {
        "type": "bar",
        "y": counts,
        "customdata": spans,
        "marker": {"color": "var(--requests)", "line": {"width": 0}},
        "hovertemplate": "%{y:,} peaked at %{customdata}<extra></extra>",
    }
    layout = _layout(view, height, 0, hovermode="closest", meta=None, dragmode=False)
    layout["margin"] = {**layout["margin"], "t": 34}
    ticks = range(0, len(limits), 1 + len(limits) // 12)
    layout["xaxis"] = _axis(
        showgrid=False,
        range=[-0.6, len(limits) - 0.3],
        tickvals=list(ticks),
        ticktext=[f"{limits[tick]:,}" for tick in ticks],
        title={"text": f"A key's peak: {advice.unit}", "standoff": 6},
    )
    decades = len(str(max(filter(None, counts), default=1)))
    layout["yaxis"] = _axis(
        type="log", range=[-0.3, decades], dtick=1, tickformat="~s", title={"text": "Keys", "standoff": 4}
    )
    marks = {"Today": advice.current, "Recommended": advice.recommended != advice.current and advice.recommended}
    for row, (name, limit) in enumerate(marks.items()):
        if limit:
            x, colour = limits.index(limit) + 0.5, ("var(--text)", "var(--good)")[row]
            line = {"color": colour, "width": 1.5, "dash": ("solid", "dot")[row]}
            layout["shapes"].append({"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line})
            layout["annotations"].append(
                {"text": f"{name} {limit:,}", "x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "yshift": 15 * row}
                | {"xanchor": "right" if x > len(limits) / 2 else "left", "showarrow": False, "font": {"color": colour}}
            )
    return {"data": [trace], "layout": layout}


def customer_demand(data: dict[str, Any], view: View, height: int) -> Figure:
    """One customer's peaks, against the limit that held for them at each time."""
    view = replace(view, scope=replace(view.scope, start=data["times"][0]))  # A quota has its own.
    place = _columns(data, view)
    pairs = list(zip(data["peaks"], data["limits"], strict=True))
    colours = ["var(--rejected)" if limit and (peak or 0) > limit else "var(--requests)" for peak, limit in pairs]
    limit = _line(data, view, "Limit", data["limits"], "var(--text)", "dot")
    limit["line"]["shape"] = "hvh"
    traces = [_bars(place, "Peak", data["peaks"], {"color": colours}), limit]
    if any(data["unlisted_at_most"]):
        marker = {"color": "var(--log-only)", "pattern": _LOG_ONLY_PATTERN}
        traces.insert(0, _bars(place, "Only sampled: at most", data["unlisted_at_most"], marker))
    axis = _axis(tickformat="~s", **_whole_ticks(traces))
    return {"data": traces, "layout": _layout(view, height, data["step"], barmode="overlay", yaxis=axis)}


def annotated(figure: Figure, annotations: Sequence[Annotation], view: View) -> Figure:
    """A time chart with a line and a flag at each annotation. Those too close to tell apart share one."""
    layout = figure["layout"]
    start, end = (datetime.fromisoformat(text) for text in layout["xaxis"]["range"])
    width = (end - start).total_seconds() / _MOST_FLAGS
    paths: dict[tuple[str, str], str] = defaultdict(str)
    for _, group in groupby(annotations, lambda each: each.ts.timestamp() // width):
        near = sorted(group, key=lambda each: each.kind == "override")
        lines = [f"{view.local(each.ts):%H:%M:%S} {each.service or 'All'}: {each.text}" for each in near]
        lines = [html.escape(visible(line[:_LONGEST_LINE])) + "…" * (len(line) > _LONGEST_LINE) for line in lines]
        if len(lines) > _MOST_LINES_OF_FLAG:
            lines[_MOST_LINES_OF_FLAG - 1 :] = [f"and {len(lines) - _MOST_LINES_OF_FLAG + 1:,} more"]
        [x], is_override = _axis_times(view, [near[0].ts]), near[0].kind == "override"
        colour = "var(--good)" if is_override else "var(--link)"
        paths[colour, "2px,3px" if is_override else "solid"] += f"M{x.replace(' ', '_')},0V1"
        layout["annotations"].append(
            {
                "text": "●" if is_override else "◆",
                "hovertext": "<br>".join(lines),
                "hoverlabel": {"bgcolor": "var(--card)"},
            }
            | {"x": x, "y": 1, "yref": "paper", "yshift": 6, "showarrow": False, "font": {"color": colour, "size": 12}}
        )
        layout["margin"] = layout["margin"] | {"t": 16}
    for (colour, dash), path in paths.items():
        line = {"color": colour, "width": 1, "dash": dash}
        layout["shapes"].append({"type": "path", "path": path, "yref": "paper", "line": line})
    return figure


def trend(series: dict[str, Any]) -> dict[str, str]:
    """A sparkline's SVG paths by class, from back to front: 20 units high, with a unit for each bucket."""
    stacked = [extra and extra + count for count, extra in zip(series["rejections"], series["log_only"], strict=True)]
    bars = {"requests": series.get("requests", []), "log-only": stacked, "rejected": series["rejections"]}
    most = max(top or 1 for tops in bars.values() for top in tops)
    return {
        name: "".join(f"M{at}.5 20v-{max(round(20 * top / most, 1), 1)}" for at, top in enumerate(tops) if top)
        for name, tops in bars.items()
    }


def _axis_times(view: View, times: Iterable[datetime | float]) -> list[str]:
    zone = timezone(view.last_moment.utcoffset() or timedelta())
    return [f"{view.local(time).astimezone(zone):%F %T}" for time in times]


def _layout(view: View, height: int, step: int, **more: Any) -> Figure:
    zone_name, offset = view.last_moment.tzname(), view.last_moment.utcoffset() or timedelta()
    days = range(view.scope.start, view.scope.end, DAY_SECONDS)
    clocks_change = any(view.local(day).utcoffset() != offset for day in days)
    whole = step or 1  # The newest bar would otherwise be cut to a sliver.
    ends = [view.scope.start // whole * whole, -(-view.scope.end // whole) * whole]
    note = {"text": f"The clocks change in this range. All times here are {zone_name}.", "font": {"size": 11}}
    return {
        "height": height,
        "margin": _MARGIN | ({"b": 62} if clocks_change else {}),
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": "var(--muted)", "size": 11, "family": "Inter, system-ui, sans-serif"},
        "hovermode": "x unified",
        "hoversubplots": "axis",
        "hoverlabel": {
            "bgcolor": "var(--card)",
            "bordercolor": "var(--line-strong)",
            "font": {"color": "var(--text)", "size": 12},
            "namelength": -1,
        },
        "showlegend": False,
        "dragmode": "zoom",
        "shapes": [],
        "annotations": [],
        "meta": {"step": step, "offset": offset.total_seconds()},
        "xaxis": {
            "type": "date",
            "range": _axis_times(view, ends),
            "showgrid": False,
            "showline": True,
            "linecolor": "var(--line-strong)",
            "ticks": "outside",
            "ticklen": 4,
            "tickcolor": "var(--line-strong)",
            "tickangle": 0,
            "hoverformat": f"%-d %b %Y, %H:%M{':%S' if step < 60 else ''} {zone_name}",
            "title": note if clocks_change else None,
            "spikecolor": "var(--muted)",
            "spikethickness": -2,
        },
        **more,
    }


def _axis(**more: Any) -> Figure:
    return {
        "fixedrange": True,
        "gridcolor": "var(--line)",
        "zeroline": False,
        "rangemode": "tozero",
        "ticks": "",
        "ticklabelstandoff": 6,
        **more,
    }


def _whole_ticks(traces: Sequence[Figure]) -> Figure:
    """Left to itself, Plotly would mark halves of a request."""
    highest = max(value or 0 for trace in traces for value in trace["y"])
    return {"nticks": 6} if highest > 5 else {"dtick": 1}


def _columns(data: dict[str, Any], view: View) -> Figure:
    return {"x": _axis_times(view, data["times"]), "offset": data["step"] * 70, "width": data["step"] * 860}


def _bars(place: Figure, name: str, values: Sequence[float | None], marker: Figure) -> Figure:
    marker = marker | {"line": {"width": 0}}
    return {"type": "bar", "name": name, "y": values, "marker": marker, "hovertemplate": "%{y:,}", **place}


def _line(data: dict[str, Any], view: View, name: str, values: Sequence[float | None], color: str, dash: str) -> Figure:
    alone = [
        before is None and after is None for before, after in zip([None, *values], [*values[1:], None], strict=False)
    ]
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": name,
        "x": _axis_times(view, data["times"]),
        "xperiod": data["step"] * 1000,
        "xperiod0": _axis_times(view, data["times"][:1])[0],
        "y": values,
        "line": {"color": color, "width": 1.5, "dash": dash},
        "marker": {"size": [4 if is_alone else 0 for is_alone in alone], "line": {"width": 0}, "opacity": 1},
        "hovertemplate": "%{y:,}",
    }


def _threshold(value: float, text: str, axis: str) -> Figure:
    return {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "yref": axis,
        "y0": value,
        "y1": value,
        "line": _THRESHOLD_LINE,
        "label": {"text": text, "textposition": "start", "yanchor": "bottom", "font": {"size": 10}},
    }


def _bands(view: View, spans: Iterable[Sequence[float]], lower: float, upper: float, color: str) -> Figure:
    """One shape for all, since Plotly takes long over each."""
    edges = [text.replace(" ", "_") for text in _axis_times(view, chain(*spans))]
    boxes = zip(edges[::2], edges[1::2], strict=True)
    return {
        "type": "path",
        "path": "".join(f"M{x0},{lower:.4f}H{x1}V{upper:.4f}H{x0}Z" for x0, x1 in boxes),
        "yref": "paper",
        "fillcolor": color,
        "line": {"width": 0},
        "layer": "below",
    }


def _lane_name(rule: str, height: float) -> Figure:
    return {
        "text": html.escape(rule),
        "showarrow": False,
        "font": {"size": 10, "color": "var(--text)"},
        "xref": "paper",
        "x": 0,
        "xanchor": "left",
        "yref": "paper",
        "y": height,
        "yanchor": "middle",
    }


def _wait_name(low: int, high: int | None) -> str:
    if high is None:
        return f"{duration(low)} or more"
    return f"{duration(low)} to {duration(high)}" if low else f"under {duration(high)}"
