"""Measurements as a picture: a panel for each sweep, and for each family that has none."""

from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from surekern._bench.measure import Measurement

FORMATS = "png", "svg", "pdf"
_OURS = "#0b6e4f"
_PEER_COLOURS = "#8a8a8a", "#d9822b", "#5b7fbd", "#a05195"
_PEER_NAMES = {"eager": "PyTorch eager", "compiled": "torch.compile"}


def draw(results: dict[str, list[Measurement]], device: str, path: Path) -> None:
    swept = [row for rows in results.values() for row in rows if row.swept]
    sweeps = [list(rows) for _, rows in groupby(swept, lambda row: row.operation)]
    others = {
        family: rows
        for family, rows in results.items()
        if any(row.peers_us for row in rows) and not any(row.swept for row in rows)
    }
    sweep_rows = (len(sweeps) + 1) // 2
    heights = [3.0] * sweep_rows + [0.8 + 0.18 * len(rows) for rows in others.values()]

    heights = heights or [1.0]

    figure = Figure(figsize=(10, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"surekern on {device}")
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for number, rows in enumerate(sweeps):
        _draw_sweep(figure.add_subplot(grid[divmod(number, 2)]), rows)
    for number, (family, rows) in enumerate(others.items(), sweep_rows):
        _draw_speed_ups(figure.add_subfigure(grid[number, :]).add_subplot(), family, rows)
    figure.savefig(path, dpi=100)


def _draw_sweep(axes: Axes, rows: list[Measurement]) -> None:
    def draw_line(name: str, times: list[float | None], colour: str) -> None:
        points = [
            (row.swept[1], time / (row.limit_us or row.floor_us))
            for row, time in zip(rows, times, strict=True)
            if row.swept and row.floor_us and time
        ]
        axes.plot(*zip(*points, strict=True), marker=".", label=name, color=colour)

    peers = dict.fromkeys(peer for row in rows for peer in row.peers_us)
    for peer, colour in zip(peers, _PEER_COLOURS, strict=False):
        draw_line(_PEER_NAMES.get(peer, peer), [row.peers_us.get(peer) for row in rows], colour)
    draw_line("surekern", [row.surekern_us for row in rows], _OURS)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xscale("log", base=2)
    # Times against a limit may span less than one power of two, which leaves a log axis one tick.
    if not rows[0].limit_us:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    yardstick = "the limit" if rows[0].limit_us else "a copy's"
    axes.set(
        title=rows[0].operation, xlabel=rows[0].swept and rows[0].swept[0], ylabel=f"time over {yardstick}"
    )
    axes.legend(fontsize="small")


def _draw_speed_ups(axes: Axes, family: str, rows: list[Measurement]) -> None:
    rows = [row for row in rows if row.peers_us]
    speed_ups = [min(row.peers_us.values()) / row.surekern_us for row in rows]
    axes.barh(
        range(len(rows)), speed_ups, color=_OURS, tick_label=[f"{r.operation}: {r.shape}" for r in rows]
    )
    axes.axvline(1, color="black", linewidth=0.6)
    axes.tick_params(axis="y", labelsize="x-small")
    axes.invert_yaxis()
    axes.set(title=family, xlabel="speed-up over the fastest peer")
