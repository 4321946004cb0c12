"""What freezing costs in time and memory. docs/pausing.md has the method and the figures.

usage: python benchmarks/pausing.py [time] [memory]
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import optuna
import psutil

from sweeper import Sweeper
from sweeper.launchers.local import LocalLauncher
from sweeper_workers.protocol.orders import NowFrozen, Thaw

STEPS = 16
ROOM = 3750 * 2**20
"""Three trials of 1 GiB, and Sweeper's own processes."""


def now():
    """Unlike `time.monotonic`, this includes the frozen time."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def train(trial, step):
    for number in range(1, STEPS + 1):
        trial.report(step() + trial.suggest_float("x", 0, 1) + 1 / number, number)
        asked = now()
        if trial.should_prune():
            raise optuna.TrialPruned
        with open("steps", "a") as file:
            print(json.dumps([trial.number, number, asked, now()]), file=file)
    return trial.params["x"]


def small(trial):
    import torch

    model = torch.nn.Linear(32, 1)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.randn(64, 32)).square().mean().backward()
        optimizer.step()
        with open("asked", "a") as file:
            print(now(), file=file)
        return 0

    return train(trial, step)


def large(trial):
    held = b"x" * 2**30
    return train(trial, lambda: time.sleep(0.05) or 0 * len(held))


def sweep(objective, budget):
    Sweeper(objective, budget=budget, max_step=STEPS, seed=0, sampler="random", quiet=True).run()
    return [json.loads(line) for line in Path("steps").read_text().splitlines()]


def times():
    frozen, thawed, send, take = [], [], LocalLauncher.send, LocalLauncher.take

    def timed_send(self, order):
        thawed.extend([now()] * (isinstance(order, Thaw) and order.takes_slot))
        send(self, order)

    def timed_take(self, readable):
        events = take(self, readable)
        frozen.extend(now() for each in events if isinstance(each, NowFrozen))
        return events

    LocalLauncher.send, LocalLauncher.take = timed_send, timed_take
    returned = [row[3] for row in sweep(small, "20x")]
    LocalLauncher.send, LocalLauncher.take = send, take
    asked = list(map(float, Path("asked").read_text().split()))
    freezes = [end - max(t for t in asked if t < end) for end in frozen]
    thaws = [min(t for t in returned if t > start) - start for start in thawed]
    for name, spans in ("freezing", freezes), ("thawing", thaws):
        middle, most = 1000 * statistics.median(spans), 1000 * max(spans)
        print(f"{name}: median {middle:.1f} ms, slowest {most:.1f} ms, of {len(spans)}")


def memory():
    os.environ["SLURM_MEM_PER_NODE"] = str(ROOM // 2**20)
    peak, most_frozen, is_over = 0, 0, threading.Event()

    def watch():
        nonlocal peak, most_frozen
        while not is_over.wait(0.02):
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                stopped = sum(each.status() == psutil.STATUS_STOPPED for each in family)
                most_frozen = max(most_frozen, stopped)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        trials = len({row[0] for row in sweep(large, "6x")})
    finally:
        is_over.set()
        watcher.join()
    print(f"peak {peak / 2**20:.0f} of {ROOM // 2**20} MiB, with up to {most_frozen} frozen")
    print(f"{trials} trials went past a step")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["time", "memory"]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            {"time": times, "memory": memory}[part]()
