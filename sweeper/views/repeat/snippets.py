"""Python that stands in for what Sweeper gives a trial: its seeds and its `trial` object."""

from __future__ import annotations

import math
import textwrap
from pathlib import Path
from typing import Any

from optuna.distributions import CategoricalDistribution

from sweeper.views.repeat.subject import Subject

_TRIAL = """\
import contextlib, json, pathlib, tempfile, optuna

class Trial(optuna.trial.FixedTrial):
    params = {params}
    dir = pathlib.Path({files!r})
    seed, attempt, last_checkpoint, max_step = {seed}, 1, None, {max_step}
    def report(self, value, step): print("step", step, "value", float(value))
    def log(self, metrics, step=None): print("step", step, metrics)
    def mark_checkpoint(self, path): self.last_checkpoint = pathlib.Path(path)
    def checkpoint(self):
        self.mark_checkpoint(tempfile.mkdtemp(prefix="checkpoint-", dir=self.dir.parent))
        return contextlib.nullcontext(self.last_checkpoint)
"""
# A choice that is no JSON is stored by its name.
_CHOICES = """\
    def suggest_categorical(self, name, choices):
        named = lambda c: c.item() if getattr(c, "shape", 0) == () else getattr(c, "__qualname__", repr(c))
        return {json.dumps(c, default=named): c for c in choices}[json.dumps(self.params[name])]
"""  # noqa: E501
_SEEDING = """\
import random, sys

class Seeds:  # As in the trial, a library is seeded only if something imports it.
    calls = {{"numpy.random": "seed", "torch": "manual_seed"}}
    def seed(self, name): getattr(sys.modules[name], self.calls[name])({seed})
    def find_spec(self, name, *where):
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in self.calls else []
        for spec in filter(None, (finder.find_spec(name, *where) for finder in others)):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), self.seed(name))
            return spec

random.seed({seed})
sys.meta_path.insert(0, Seeds())
for library in Seeds.calls.keys() & sys.modules.keys(): Seeds().seed(library)
"""
_CURRENT = """
trial = Trial(Trial.params, {number})
trial.dir.mkdir(parents=True, exist_ok=True)
with contextlib.suppress(ImportError):  # For code that asks Sweeper for its trial.
    import sweeper
    sweeper.current_trial = lambda: trial
"""


def seeding(subject: Subject) -> str:
    return _SEEDING.format(seed=subject.trial.record.seed)


def stand_in(subject: Subject) -> str:
    """Defines `trial`."""
    trial = subject.trial
    text = _TRIAL.format(
        params=literal(subject.params | subject.moved),
        files=str(subject.home.files),
        seed=trial.record.seed,
        max_step=trial.record.max_step or _plain_max_step(subject),
    )
    if any(isinstance(d, CategoricalDistribution) for d in trial.stored.distributions.values()):
        text += _CHOICES
    positions = {each.name: each.position for each in trial.record.rung if each.kind == "fallback"}
    if positions:
        text += f"    def fallback(self, name, choices): return choices[{positions!r}[name]]\n"
    for ladder in trial.record.rung:
        if ladder.kind == "micro_batch":
            text += f"    def micro_batch(self, batch_size): return {ladder.value}\n"
    return text + _CURRENT.format(number=trial.number)


def site_module(subject: Subject, *, with_trial: bool) -> str:
    """What Python runs before a command's script."""
    return (
        "import os\n"
        "# Only this process is seeded, and not those that it starts.\n"
        'os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]\n'
        f"{stand_in(subject) if with_trial else ''}{seeding(subject)}"
    )


def call_of_reference(subject: Subject) -> str:
    """As in a trial, the seeds are set before the objective's module is imported."""
    reference, config = subject.reference, subject.run.origin.config
    assert reference
    beside = reference.file or (config and subject.cwd / config)
    folders = dict.fromkeys([*([subject.relative(Path(beside).parent)] if beside else []), "."])
    arguments = subject.setting("objective_args")
    call = (
        "import importlib, sys\n"
        f"sys.path[:0] = [str(pathlib.Path(each).absolute()) for each in {[*folders]!r}]\n"
        f"{seeding(subject)}"
        f"objective = importlib.import_module({reference.module!r}).{reference.attribute}\n"
        f"print(objective(trial{f', **{literal(arguments)}' if arguments else ''}))\n"
    )
    return f'{stand_in(subject)}\nif __name__ == "__main__":\n{textwrap.indent(call, "    ")}'


def call_through_script(subject: Subject) -> str:
    """Only the script can make its objective, so it runs up to where it would begin the sweep."""
    origin = subject.run.origin
    argv = [origin.script, *origin.argv[1:]]
    return f"""{stand_in(subject)}
class Once:  # The script runs as it did, but its sweep is this one call.
    def __init__(self, objective, objective_args=None, **settings):
        self.objective, self.arguments = objective, objective_args or {{}}
    def run(self, *args, **options):
{textwrap.indent(seeding(subject), " " * 8)}        print(self.objective(trial, **self.arguments))
        raise SystemExit

import runpy, sys, sweeper
sweeper.Sweeper, sys.argv = Once, {argv!r}
sys.path[0] = str(pathlib.Path(sys.argv[0]).resolve().parent)
runpy.run_path(str(pathlib.Path(sys.argv[0]).absolute()), run_name="__main__")
"""


def call_in_place(subject: Subject) -> str:
    """For where the objective is defined already, such as a notebook."""
    name = (subject.run.origin.objective or "").rpartition(":")[2]
    arguments = ", **objective_args" if subject.setting("objective_args") else ""
    call = f"print({name if name.isidentifier() else 'objective'}(trial{arguments}))"
    return f"{stand_in(subject)}\n{seeding(subject)}{call}\n"


def literal(value: Any) -> str:
    """Like `repr`, which has no spelling for an infinity or NaN."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_special else repr(value)


def _plain_max_step(subject: Subject) -> int | None:
    step = subject.setting("max_step")
    return step if isinstance(step, int) else None
