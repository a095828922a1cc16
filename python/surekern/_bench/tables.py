"""Measurements as tables."""

from rich import box
from rich.table import Column, Table

from surekern._bench.measure import Measurement


def family_tables(family: str, rows: list[Measurement]) -> list[Table]:
    """The rows that have a limit get a table of their own."""
    parts = [row for row in rows if not row.limit_us], [row for row in rows if row.limit_us]
    return [_family_table(family, part) for part in parts if part]


def _family_table(family: str, rows: list[Measurement]) -> Table:
    if any(row.work_growth for row in rows):
        return _growth_table(family, rows)
    peers = list(dict.fromkeys(peer for row in rows for peer in (*row.peers_us, *row.failed_peers)))
    has_flops = any(row.flops for row in rows) and not any(row.floor_us for row in rows)
    has_tokens = any(row.tokens for row in rows)
    has_memory = any(row.peak_bytes for row in rows)
    yardstick = ["tokens/s"] if has_tokens else ["TFLOP/s"] if has_flops else ["floor", "x floor"]
    if has_memory:
        yardstick = ["MB", "a peer's least MB"]
    if rows[0].limit_us:
        yardstick += ["limit", "x limit"]
    variants = list(dict.fromkeys(name for row in rows for name in row.variants_us))
    has_shares = any(row.share_left_over is not None for row in rows)
    table = _table(
        ["surekern", *yardstick, *["left over"] * has_shares, *peers, "speed-up", "noise", *variants]
    )
    table.title = f"{family}: microseconds a call; speed-up is over the fastest peer"
    for row in rows:
        if has_memory:
            least = min(filter(None, row.peers_peak_bytes.values()), default=None)
            against = [_figure(each and each / 1e6) for each in (row.peak_bytes, least)]
        elif has_tokens:
            against = [_figure(row.tokens / row.surekern_us * 1e6)]
        elif has_flops:
            against = [_figure(row.flops / row.surekern_us / 1e6)]
        else:
            against = [_figure(row.floor_us), f"{row.surekern_us / row.floor_us:.2f}" if row.floor_us else ""]
        if row.limit_us:
            against += [_figure(row.limit_us), f"{row.surekern_us / row.limit_us:.2f}"]
        if has_shares:
            against.append("" if row.share_left_over is None else f"{row.share_left_over:.1%}")
        times = ["failed" if peer in row.failed_peers else _figure(row.peers_us.get(peer)) for peer in peers]
        verdict = _speed_up(row), f"{row.noise:.0%}"
        others = [_figure(row.variants_us.get(name)) for name in variants]
        table.add_row(*_names(row), _figure(row.surekern_us), *against, *times, *verdict, *others)
    if variants:
        table.title += f"; the columns from {variants[0]} on are surekern's too"
    failures = {f"{peer} failed: {message}" for row in rows for peer, message in row.failed_peers.items()}
    table.caption = "\n".join(sorted(failures)).replace("[", r"\[") or None
    return table


def _growth_table(family: str, rows: list[Measurement]) -> Table:
    table = _table(["surekern", "MB", "x work", "x time", "x a copy's time", "x memory"])
    table.title = (
        f"{family}: microseconds a call, the memory that it takes, and their growth from the usual size"
    )
    usual: dict[str, Measurement] = {}
    for row in rows:
        first = usual.setdefault(row.operation, row)
        pairs = (
            (row.surekern_us, first.surekern_us),
            (row.floor_us, first.floor_us),
            (row.peak_bytes, first.peak_bytes),
        )
        growth = [now / then if now and then else None for now, then in pairs]
        figures = row.surekern_us, row.peak_bytes and row.peak_bytes / 1e6, row.work_growth, *growth
        table.add_row(*_names(row), *map(_figure, figures))
    return table


def demo_table(rows: list[Measurement]) -> Table:
    table = _table(["error", "surekern µs", "PyTorch µs", "speed-up"])
    table.caption = "error: the largest difference from float64, over the largest value"
    for row in rows:
        peer = min(row.peers_us.values(), default=None)
        table.add_row(
            *_names(row), f"{row.error:.1e}", _figure(row.surekern_us), _figure(peer), _speed_up(row)
        )
    return table


def _table(figures: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in ("operation", "shape", "type")]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(
        *columns,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 0, 0, 1),
        title_justify="left",
        caption_justify="left",
    )


def _names(row: Measurement) -> tuple[str, str, str]:
    return row.operation, row.shape, row.dtype


def _speed_up(row: Measurement) -> str:
    return f"{min(row.peers_us.values()) / row.surekern_us:.2f}" if row.peers_us else ""


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
