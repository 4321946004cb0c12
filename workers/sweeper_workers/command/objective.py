"""The objective that runs a command: it fills in the parameters and reads the metric back."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from sweeper_workers.command import script
from sweeper_workers.command.arguments import filled_arguments, passed_together
from sweeper_workers.command.hydra_refusal import explain_refusal
from sweeper_workers.command.placeholders import flags_of, names_in
from sweeper_workers.command.resuming import CannotGoOn
from sweeper_workers.command.scores import Pruned, Scores
from sweeper_workers.command.site import sitecustomize
from sweeper_workers.command.wandb_agent import WandbAgent
from sweeper_workers.protocol.job import Command
from sweeper_workers.system import memory, processes
from sweeper_workers.trial import plain
from sweeper_workers.trial.client import Client, rank
from sweeper_workers.trial.findings import Findings


class CommandRun:
    """One attempt at a trial whose objective is a command."""

    def __init__(
        self, command: Command, client: Client, host: script.Host, grace: float, findings: Findings
    ) -> None:
        self._findings = findings
        self._command = command
        self._client = client
        self._host = host
        self._grace = grace
        self._rank = rank() or 0
        self._values = self._placeholders()
        scored = command.model_copy(update={"metrics": ()}) if self._rank else command
        self._scores = Scores(scored, self._values, client, may_pause=host.may_pause)
        self._agent: WandbAgent | None = None

    def run(self) -> tuple[float, ...] | None:
        try:
            return self._run()
        except CannotGoOn as why:
            self._client.start_over(str(why))

    def _run(self) -> tuple[float, ...] | None:
        command, assignment, values = self._command, self._client.assignment, self._values
        if not self._rank:  # So that several torchruns can run at once.
            port = str(processes.free_port())
            ports = {"PET_MASTER_PORT": port, "MASTER_PORT": os.getenv("MASTER_PORT", port)}
            self._host.watch.set_environment(ports)
        if command.wandb:
            config = {name: values[name] for name in (*assignment.params, *command.fallbacks)}
            self._agent = WandbAgent(command.wandb, config, assignment, self._rank)
            self._agent.prepare(self._host.watch)
        self._adapt_libraries()
        if not self._rank:
            self._scores.begin()
        if status := self._execute(self._arguments()):
            if refusal := explain_refusal(self._scores.last_output):
                self._client.doubt(refusal)
            processes.exit_like(status)
        if self._rank:
            return None
        if command.wandb and not command.metrics:
            return (0.0,)
        return plain.objective_values(self._scores.results(), len(assignment.directions))

    def _adapt_libraries(self) -> None:
        """Apply `sitecustomize` to a forked script, and to every Python that the command starts."""
        self._host.watch.set_environment(sitecustomize.on_search_path())
        if self._command.wandb or self._command.metrics:
            self._host.watch.set_environment({sitecustomize.METRIC_VARIABLE: "1"})
        for module, adapt in sitecustomize.adapters().items():
            self._host.watch.when_imported(module, adapt)

    def _placeholders(self) -> dict[str, Any]:
        client, command = self._client, self._command
        params = client.assignment.params
        rung = {name: client.fallback(name, choices) for name, choices in command.fallbacks.items()}
        if (of := command.micro_batch_of) is not None:
            batch_size = params[of] if isinstance(of, str) else of
            rung["micro_batch"] = client.micro_batch(batch_size)
            rung["grad_accum"] = batch_size // rung["micro_batch"]
        ours = {
            "trial_dir": str(client.files),
            "trial_number": client.assignment.number,
            "seed": client.assignment.seed,
        }
        return ours | params | rung

    def _arguments(self) -> list[str]:
        command, assignment, values = self._command, self._client.assignment, self._values
        for name in {*command.derived} - values.keys():
            if any(name in names_in(part) for part in command.arguments):
                self._client.doubt(
                    f"`derived.{name}` needs a parameter that this trial lacks\n"
                    f"Pass it as {{--{name}}}, which is then left out."
                )
        params = passed_together(command, assignment.params, values)
        if command.base_config:
            # Its parsers take time to import, which other commands need not spend.
            from sweeper_workers.command.config_file import write_config_file

            base = Path(command.base_config)
            target = Path(assignment.log).with_name(f"config{base.suffix}")
            write_config_file(base, params, target)
            values = values | {"config_file": str(target)}
        macros = self._agent.expand if self._agent else None
        return filled_arguments(command, values, params, macros)

    def _execute(self, arguments: list[str]) -> int | None:
        """Run the command to its end, and return its status. Raises `Pruned` if it was stopped."""
        execution = script.Execution(arguments, self._host)
        self._client.gauge = memory.Gauge(execution.pid)
        pruned = False
        try:
            for data in execution.follow():
                self._take(data)
                if execution.status is None:
                    self._scores.await_verdict()
            self._take_entries()
            if not execution.status:  # After a crash, a progress bar shows an unfinished epoch.
                self._scores.take_output(b"")
        except Pruned:
            pruned = True
            self._stop(execution)
            self._scores.tell_unreported_steps()
        except BaseException:
            self._stop(execution)
            raise
        finally:
            if self._agent:
                self._agent.remove_feed()
            self._findings.send(self._client)
        if pruned or not execution.status:
            self._refuse_ignored_flags()
            if self._host.explain:
                os.write(self._host.log, self._scores.explain().encode(errors="replace"))
        if pruned:
            raise Pruned
        return execution.status

    def _stop(self, execution: script.Execution) -> None:
        """What the script still prints is kept, as its checkpoint may be ahead of its reports."""
        self._scores.is_stopping = True
        for data in execution.stop(self._grace):
            self._take(data)
        self._scores.take_waiting_lines()
        self._take_entries()

    def _refuse_ignored_flags(self) -> None:
        command = self._command
        flags = flags_of(command.arguments, (*command.parameters, *command.derived))
        if ignored := " and ".join(self._findings.ignored_flags(flags)):
            self._client.doubt(
                f"the script has no flag {ignored}, so a parameter never reaches the training\n"
                "Its `parse_known_args` drops unknown flags without an error. In `command`, write"
                " the flag as the script's --help has it."
            )

    def _take(self, data: bytes) -> None:
        self._take_entries()
        if data:
            self._scores.take_output(data)

    def _take_entries(self) -> None:
        for entry in self._agent.entries() if self._agent else ():
            self._scores.take_entry(entry)
