"""Adapts libraries in the programs that a trial starts.

It holds torch to the trial's share of its GPU. So that a command's metric can be read,
it keeps `wandb` offline and copies what the script logs to a file that its trial reads, and it
gives Lightning the progress bar that prints each epoch into a file.

Any Python that a trial starts imports this first. That may be an old one in another environment,
so only the standard library is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

FEED_VARIABLE = "SWEEPER_WANDB_FEED"
METRIC_VARIABLE = "SWEEPER_READS_METRIC"
RUNS_VARIABLE = "SWEEPER_WANDB_RUNS"
SHARE_VARIABLE = "SWEEPER_GPU_SHARE"

_MAX_DEPTH = 10
_TAG = "_sweeper_tag"


def adapters() -> dict[str, Callable[[Any], None]]:
    """By the name of a module, what is to be done to it once it has been imported."""
    found: dict[str, Callable[[Any], None]] = {
        f"{package}.trainer.connectors.callback_connector": _adapt_lightning
        for package in ("lightning.pytorch", "pytorch_lightning")
        if METRIC_VARIABLE in os.environ
    }
    if FEED_VARIABLE in os.environ:
        found["wandb"] = _adapt_wandb
    elif RUNS_VARIABLE in os.environ:
        found["wandb"] = note_wandb_runs
    if SHARE_VARIABLE in os.environ:
        found["torch"] = hold_to_share
    return found


def on_search_path() -> dict[str, str]:
    """The variable with which a new Python imports this module."""
    entries = (os.path.dirname(__file__), os.getenv("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def hold_to_share(torch: Any) -> None:
    """The CUDA context comes out of the share too, though torch does not count it.

    PYTORCH_CUDA_ALLOC_CONF has such a limit only in recent versions, and older ones fail on it.
    """
    share, context = map(float, os.environ[SHARE_VARIABLE].split())

    def hold() -> None:
        left = share - context / torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(max(left, share / 2), 0)

    # Setting it now would start CUDA, before the objective has had its say on how.
    torch.cuda._lazy_call(hold)


def _adapt_lightning(module: Any) -> None:
    """Outside a terminal, the rich bar prints nothing until training ends. Use the tqdm bar."""
    connector = getattr(module, "_CallbackConnector", None)
    real_configure: Any = getattr(connector, "_configure_progress_bar", None)

    def configure(self: Any, *args: Any, **options: Any) -> None:
        real_configure(self, *args, **options)
        for index, bar in enumerate(self.trainer.callbacks):
            if type(bar) is module.RichProgressBar and bar.is_enabled:
                self.trainer.callbacks[index] = module.TQDMProgressBar()

    if connector and real_configure:
        connector._configure_progress_bar = configure


def note_wandb_runs(wandb: Any) -> None:
    """Make a file that says that `wandb` is imported, and list in it each run that is opened."""
    if not hasattr(wandb, "sdk"):
        return
    real_init, path = wandb.init, os.environ[RUNS_VARIABLE]

    def note(run: Any) -> Any:
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(f"{run.id}\n" if run and not run.disabled else "")
        return run

    note(wandb.run)
    wandb.init = functools.wraps(real_init)(lambda *args, **kw: note(real_init(*args, **kw)))


def _adapt_wandb(wandb: Any) -> None:
    if not hasattr(wandb, "sdk"):
        return  # Without the package, the `wandb` folder of earlier runs can be imported.
    run, summary = wandb.sdk.wandb_run.Run, wandb.sdk.wandb_summary.Summary
    real_init, real_log, real_update = wandb.init, run.log, summary.update
    real_define = run.define_metric

    @functools.wraps(real_init)
    def init(*args: Any, **options: Any) -> Any:
        # Scripts disable the runs that are not to count, such as those of further ranks.
        if options.get("mode") == "disabled":
            if not _is_further_rank():
                warning = "wandb.init has mode=disabled, so nothing that it logs counts"
                print(warning, file=sys.stderr)
            return real_init(*args, **options)
        opened = real_init(*args, **{**options, "mode": "offline"})
        is_resumed = options.get("resume") not in (None, False, "never")
        tag = {"run": opened.id, "opening": "" if is_resumed else os.urandom(4).hex()}
        for part in (opened, opened.summary):  # `init` may return a run that is open already.
            vars(part).setdefault(_TAG, tag)
        _send(opened, "start", {})
        return opened

    @functools.wraps(real_log)
    def log(self: Any, data: Any, step: Any = None, commit: Any = None, **options: Any) -> None:
        real_log(self, data, step, commit, **options)
        given = None if step is None else int(step)
        _send(
            self, "log", data, step=given, commit=bool(step is None if commit is None else commit)
        )

    @functools.wraps(real_update)
    def update(self: Any, values: Any) -> None:
        real_update(self, values)
        _send(self, "summary", values)

    @functools.wraps(real_define)
    def define(self: Any, *args: Any, **options: Any) -> Any:
        metric = real_define(self, *args, **options)
        if metric.summary:
            _send(self, "define", {}, summaries={metric.name: ",".join(metric.summary)})
        return metric

    @functools.wraps(wandb.login)
    def login(*args: Any, **options: Any) -> bool:
        return True

    wandb.init, wandb.login = init, login
    run.log, run.define_metric, summary.update = log, define, update


def _send(source: Any, kind: str, values: Mapping[str, Any], **details: Any) -> None:
    """`source` is a run or its summary."""
    if FEED_VARIABLE in os.environ and not _is_further_rank():
        # A run that was passed to another process has lost its tag.
        tag = vars(source).get(_TAG) or {
            "run": os.getenv("WANDB_RUN_ID", "") if kind == "summary" else source.id
        }
        line = json.dumps({"kind": kind, "values": dict(_numbers(values)), **tag, **details})
        # One write to a file in append mode, so that lines from several processes stay whole.
        with open(os.environ[FEED_VARIABLE], "ab", buffering=0) as feed:
            feed.write(f"{line}\n".encode())


def _is_further_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank())
    return os.getenv("RANK", "0") not in ("", "0", "-1")


def _numbers(values: Mapping[str, Any], *around: str) -> Iterator[tuple[str, float]]:
    """Nested names are joined with dots, as in W&B. Images, tables and text are left out."""
    for name, value in values.items():
        if isinstance(value, Mapping) and len(around) < _MAX_DEPTH:
            yield from _numbers(value, *around, str(name))
        elif hasattr(type(value), "__float__"):
            with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
                number = float(value.item() if hasattr(value, "item") else value)
                yield ".".join((*around, str(name))), number


class _Finder:
    """Finds a module as the other finders do, and adapts it once it has been executed."""

    def __init__(self) -> None:
        self.adapters = adapters()
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.adapters or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        # Without the package, the `wandb` folder of earlier runs is found, which has no loader.
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                self.adapters[name](module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _watch: Any = importlib.import_module("sweeper_watch")
    _watch.install()
    importlib.import_module("sweeper_clock").install()
    sys.meta_path.insert(0, _finder := _Finder())
    _finder.adapters["argparse"] = _watch.adapt_argparse
    _run_the_hidden_sitecustomize()
