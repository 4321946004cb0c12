"""The objective that runs a command: it fills in the parameters and reads the metric back."""

from __future__ import annotations

import contextlib
import json
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper_workers.job import Command, Metric
from sweeper_workers.placeholders import fill
from sweeper_workers.system import processes, signals
from sweeper_workers.trial import plain, script, usage
from sweeper_workers.trial.client import Client, rank
from sweeper_workers.trial.printed import Lines, MetricReader, Reading, names_with_numbers

_REMEMBERED_OUTPUT = 2**16
_TIME_TO_DRAIN = 0.5
"""After the command has ended, a process that it left behind may keep its output open."""


class Pruned(Exception):
    pass


class MetricNotFound(Exception):
    pass


class CommandRun:
    def __init__(self, command: Command, client: Client, host: script.Host, grace: float) -> None:
        self._command = command
        self._client = client
        self._host = host
        self._grace = grace
        self._readers = [] if rank() else [MetricReader(metric) for metric in command.metrics]
        self._readings: list[list[Reading]] = [[] for _ in command.metrics]
        self._steps: set[int] = set()
        self._lines = Lines()
        self._tail = b""
        self._events: queue.Queue[bytes | int] = queue.Queue(maxsize=64)
        self._output_ended = False
        self._status: int | None = None

    def run(self) -> tuple[float, ...] | None:
        values = self._placeholders()
        if not rank():  # So that several torchruns can run at once.
            port = str(processes.free_port())
            ports = {"PET_MASTER_PORT": port, "MASTER_PORT": os.getenv("MASTER_PORT", port)}
            self._host.watch.set_environment(ports)
        if status := self._execute([fill(part, values) for part in self._command.arguments]):
            processes.exit_like(status)
        if rank():
            return None
        metrics = self._command.metrics or (None,)
        results = [self._result(index, metric, values) for index, metric in enumerate(metrics)]
        return plain.objective_values(results, len(self._client.assignment.directions))

    def _placeholders(self) -> dict[str, Any]:
        client, command = self._client, self._command
        params = client.assignment.params
        rung = {name: client.fallback(name, choices) for name, choices in command.fallbacks.items()}
        if (of := command.micro_batch_of) is not None:
            batch_size = params[of] if isinstance(of, str) else of
            rung["micro_batch"] = client.micro_batch(batch_size)
            rung["grad_accum"] = batch_size // rung["micro_batch"]
        if rung and not rank():
            self._set_old_files_aside(json.dumps(rung))
        ours = {
            "trial_dir": str(client.files),
            "trial_number": client.assignment.number,
            "seed": client.assignment.seed,
        }
        return ours | params | rung

    def _set_old_files_aside(self, rung: str) -> None:
        """A script that finds files written under another batch size would resume from them."""
        files, aside = self._client.files, Path(self._client.assignment.checkpoints)
        aside.mkdir(exist_ok=True)
        marker = aside / "rung.json"
        if marker.exists() and marker.read_text() != rung and any(files.iterdir()):
            files.rename(aside / f"before-attempt-{self._client.assignment.attempt}")
            files.mkdir()
        marker.write_text(rung)

    def _execute(self, arguments: list[str]) -> int:
        reader, writer = os.pipe()
        child = script.start(arguments, writer, self._host)
        os.close(writer)
        self._client.gauge = usage.Gauge(child.pid)
        forked = [] if child.popen else [child.pid]
        signals.relay_stack_requests(lambda number, _: processes.send_signal(forked, number))
        threading.Thread(target=self._copy_output, args=(reader,), daemon=True).start()
        threading.Thread(target=self._await_exit, args=(child,), daemon=True).start()
        try:
            for data in self._output(math.inf):
                self._read(data)
            self._read(b"")
        except BaseException:
            if self._status is None:
                processes.signal_group(child.pid, signal.SIGTERM)
                for _ in self._output(time.monotonic() + self._grace):
                    pass
            raise
        assert self._status is not None
        return self._status

    def _copy_output(self, reader: int) -> None:
        while data := os.read(reader, 2**16):
            with contextlib.suppress(OSError):
                os.write(self._host.log, data)
            self._events.put(data)
        self._events.put(b"")

    def _await_exit(self, child: processes.Child) -> None:
        self._events.put(child.poll(wait=True) or 0)

    def _output(self, deadline: float) -> Iterator[bytes]:
        """What the command prints, until it has ended or the deadline has passed."""
        allowance = math.inf
        while (self._status is None or not self._output_ended) and allowance > 0:
            patience = deadline - time.monotonic() if self._status is None else _TIME_TO_DRAIN
            try:
                # In short waits, since a signal that another thread takes does not wake this one.
                event = self._events.get(timeout=max(0.0, min(patience, 1.0)))
            except queue.Empty:
                if patience <= 1.0:
                    return
                continue
            if isinstance(event, int):
                self._status, allowance = event, 2 * self._events.maxsize
            elif event:
                allowance -= 1
                yield event
            else:
                self._output_ended = True
            if time.monotonic() > deadline:
                return

    def _read(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_REMEMBERED_OUTPUT:]
        for piece in self._lines.feed(data) if self._readers else ():
            for index, reader in enumerate(self._readers):
                for reading in reader.read(piece):
                    self._readings[index].append(reading)
                    self._pass_on(self._command.metrics[index], reading)

    def _pass_on(self, metric: Metric, reading: Reading) -> None:
        if len(self._readers) > 1 or reading.step in self._steps:
            self._client.log({metric.name: reading.value}, reading.step)
            return
        self._steps.add(reading.step)
        self._client.report(reading.value, reading.step)
        if self._client.should_prune(alone=True):
            raise Pruned

    def _result(self, index: int, metric: Metric | None, placeholders: dict[str, Any]) -> float:
        if metric and metric.file:
            return _from_file(Path(fill(metric.file, placeholders)), metric.name)
        reports = [value for _, value in sorted(self._client.read("reports").items())]
        printed = [reading.value for reading in self._readings[index]] if metric else []
        logged = self._client.read("logged").get(metric.name, []) if metric else []
        if not (seen := reports + (printed or logged)):
            raise MetricNotFound(self._why_missing(metric))
        if metric and metric.reduce == "best":
            best = min if self._client.assignment.directions[index] == "minimize" else max
            return float(best(filter(math.isfinite, seen), default=seen[-1]))
        return float(seen[-1])

    def _why_missing(self, metric: Metric | None) -> str:
        output = self._tail.decode(errors="replace")
        if names := names_with_numbers(output):
            seen = f"it printed values for {', '.join(names)}"
        elif output.strip():
            seen = f"its last line was {output.strip().splitlines()[-1][:100]!r}"
        else:
            seen = "it printed nothing"
        if metric is None:
            return f"the command reported nothing, and no `metric` is set; {seen}"
        sought = metric.pattern or f"{metric.name}=NUMBER or {metric.name}: NUMBER"
        return f"the command never printed {sought}; {seen}"


def _from_file(path: Path, name: str) -> float:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MetricNotFound(f"cannot read {name} from the metric file {path}: {error}") from None
    value = content
    for key in [name] if isinstance(content, dict) and name in content else name.split("."):
        if isinstance(value, dict):
            if key not in value:
                raise MetricNotFound(f"{path} has no {name}; it has {', '.join(value) or 'nothing'}")
            value = value[key]
    return plain.number(value, f"{name} in {path}")
