"""Compares transformers' causal language models, patched against unpatched. Exits with 1 if any differs."""

import argparse
import multiprocessing
import os
import queue
import resource
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

import surekern
from helpers.model_comparison import Report, compare
from helpers.tiny_models import MODEL_TYPES

OUTCOMES = ("served", "partly served", "left", "not built", "DIFFERENT")
MOST_WORKERS = 8
MOST_BYTES = 12 * 2**30


class Worker:
    """A process that compares models, and that is replaced if one hangs or crashes it."""

    def __init__(self, device, seconds):
        self._device, self._seconds, self._process = device, seconds, None

    def compare(self, model_type):
        if self._process is None:
            self._pipe, other_end = multiprocessing.Pipe()
            spawn = multiprocessing.get_context("spawn")
            self._process = spawn.Process(target=_serve, args=(other_end, self._device), daemon=True)
            self._process.start()
            other_end.close()
        try:
            self._pipe.send(model_type)
            if self._pipe.poll(self._seconds):
                report, is_sound = self._pipe.recv()
                if not is_sound:
                    self.stop()
                return report
            failure = f"it did not finish in {self._seconds:g} s"
        except (EOFError, OSError):
            failure = "its process died"
        self.stop()
        return Report(model_type, differences=[failure])

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe, device):
    torch.set_num_threads(1)
    surekern.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if device == "cpu":  # CUDA reserves far more addresses than it uses
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    while True:
        report = compare(pipe.recv(), device)
        pipe.send((report, device == "cpu" or _gpu_still_works()))


def _gpu_still_works():
    """An assertion in one model's kernel fails every later call of the process."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def compare_all(model_types, device, workers, seconds):
    """Yields the reports in order."""
    idle = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(Worker(device, seconds))

    def compare_one(model_type):
        worker = idle.get()
        try:
            return worker.compare(model_type)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        yield from threads.map(compare_one, model_types)
    while not idle.empty():
        idle.get().stop()


def _outcome(report):
    if report.differences:
        return "DIFFERENT"
    if report.unbuilt:
        return "not built"
    if not report.served:
        return "left"
    return "partly served" if report.left else "served"


def _print_grouped(title, pairs):
    groups = defaultdict(list)
    for model_type, reason in pairs:
        groups[reason].append(model_type)
    if groups:
        print(f"\n{title}")
    for reason, model_types in groups.items():
        print(f"  {'; '.join(model_types)}\n      {reason}")


def main(arguments=None):
    has_gpu = torch.cuda.is_available() and surekern.info()["cuda_architectures"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), MOST_WORKERS))
    parser.add_argument("--seconds", type=float, default=300, help="the limit for one model")
    options = parser.parse_args(arguments)
    if unknown := set(options.model_types) - set(MODEL_TYPES):
        parser.error(f"transformers has no causal language model of type {', '.join(sorted(unknown))}")

    reports = []
    for report in compare_all(
        options.model_types or MODEL_TYPES, options.device, options.workers, options.seconds
    ):
        print(f"{report.model_type:28}{_outcome(report):15}{' '.join(sorted(report.served))}", flush=True)
        reports.append(report)
    _print_grouped(
        "Left to the model", [(each.model_type, why) for each in reports for why in sorted(each.left)]
    )
    _print_grouped(
        "Checks that the unpatched model fails",
        [(f"{each.model_type}: {name}", why) for each in reports for name, why in each.not_run.items()],
    )
    _print_grouped("Not built", [(each.model_type, each.unbuilt) for each in reports if each.unbuilt])
    _print_grouped("DIFFERENT", [(each.model_type, what) for each in reports for what in each.differences])

    outcomes = [_outcome(report) for report in reports]
    counts = ", ".join(f"{outcomes.count(name)} {name.lower()}" for name in OUTCOMES)
    compared, not_run = sum(each.compared for each in reports), sum(len(each.not_run) for each in reports)
    print(f"\ntransformers {transformers.__version__} on {options.device}, {len(reports)} models: {counts}")
    print(f"{compared} checks compared, {not_run} not run")
    return int("DIFFERENT" in outcomes or set(outcomes) == {"not built"})


if __name__ == "__main__":
    sys.exit(main())
