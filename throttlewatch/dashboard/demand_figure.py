"""The chart of a policy's demand."""

import itertools

from throttlewatch.advice.recommend import Advice
from throttlewatch.dashboard.figures import Figure, _axis, _layout
from throttlewatch.dashboard.view import View


def peaks(advice: Advice, view: View, height: int) -> Figure:
    """A bar for each candidate limit, of the keys that it is the first to admit. The slider colours those above it."""
    steps = advice.candidates()
    limits = [step.limit for step in steps]
    above = [advice.keys, *(step.at_most for step in steps)]
    counts = [before - after or None for before, after in itertools.pairwise(above)]
    spans = [
        f"{low + 1:,} to {high:,}" if low + 1 < high else f"{high:,}" for low, high in itertools.pairwise([0, *limits])
    ]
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
    marks = {"Today": advice.current, "Recommended": advice.recommended}
    for row, (name, limit) in enumerate(marks.items()):
        if limit is not None:
            x, colour = limits.index(limit) + 0.5, ("var(--text)", "var(--good)")[row]
            line = {"color": colour, "width": 1.5, "dash": ("solid", "dot")[row]}
            layout["shapes"].append({"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line})
            layout["annotations"].append(
                {"text": f"{name} {limit:,}", "x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "yshift": 15 * row}
                | {"xanchor": "right" if x > len(limits) / 2 else "left", "showarrow": False, "font": {"color": colour}}
            )
    return {"data": [trace], "layout": layout}
