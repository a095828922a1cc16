"""`surekern bench` and `surekern demo`."""

import json
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from surekern._bench import FAMILIES
from surekern._bench.measure import Measurement, WrongResultError, describe_machine, measure
from surekern._bench.tables import demo_table, family_tables
from surekern._bench.workload import Workload
from surekern._cli.devices import choose_device
from surekern._cli.errors import CommandError


def bench(
    families: list[str], device_name: str | None, json_path: Path | None, plot_path: Path | None
) -> None:
    device = choose_device(device_name)
    if plot_path:
        from surekern._bench import plot

        if plot_path.suffix[1:].lower() not in plot.FORMATS:
            raise CommandError(f"cannot draw {plot_path}: its name must end in .{', .'.join(plot.FORMATS)}")
    for path in filter(None, (json_path, plot_path)):
        try:  # now, not after minutes of measuring; an existing file keeps its contents until then
            path.open("a").close()
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from None
    console = _announce(device)
    machine = describe_machine(device)
    results: dict[str, list[Measurement]] = {}
    for family in families:
        module = FAMILIES[family]
        results[family] = _measure_all(module.workloads(device), device)
        console.print(*family_tables(family, results[family]))
        if plot_path and hasattr(module, "sweep"):
            swept = _measure_all(module.sweep(device), device)
            console.print(*family_tables(f"{family}, swept", swept))
            results[family] += swept
        if json_path:  # after each family, so that an interrupted run keeps what it has measured
            rows = [{"family": name, **asdict(row)} for name, found in results.items() for row in found]
            json_path.write_text(json.dumps({**machine, "measurements": rows}, indent=1) + "\n")
    if plot_path:
        plot.draw(results, machine["device"], plot_path)


def demo(device_name: str | None) -> None:
    device = choose_device(device_name)
    console = _announce(device)
    workloads = [workload for family in FAMILIES.values() for workload in family.demo(device)]
    # Each family's first peer is what PyTorch does without being asked.
    workloads = [
        replace(w, peers=dict([next(iter(w.peers.items()))]), moved_bytes=0, variants={}, is_sustained=False)
        for w in workloads
    ]
    console.print(demo_table(_measure_all(workloads, device)))


def _announce(device: torch.device) -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file has no right margin to fold a table at
    machine = describe_machine(device)
    console.print(f"surekern {machine['surekern']} and PyTorch {machine['torch']} on {machine['device']}")
    return console


def _measure_all(workloads: list[Workload], device: torch.device) -> list[Measurement]:
    rows = []
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(workloads))
        for group in _timed_together(workloads):
            progress.update(task, description=f"{group[0].operation} {group[0].shape}")
            try:
                rows += measure(group, device)
            except WrongResultError as error:
                raise CommandError(str(error)) from None
            progress.advance(task, len(group))
    return rows


def _timed_together(workloads: list[Workload]) -> list[list[Workload]]:
    """Sizes that are compared share their rounds: speed drifts with a CPU's load and a GPU's power draw."""
    if all(workload.work_growth for workload in workloads):
        return [list(sizes) for _, sizes in groupby(workloads, key=lambda workload: workload.operation)]
    return [[workload] for workload in workloads]
