"""The `sweep` command: its arguments. What it does is imported late, so that `--help` is quick."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from sweeper.errors import ConfigError, SweeperError
from sweeper.formatting import printable

app = typer.Typer(
    name="sweep",
    help="Hyperparameter sweeps for PyTorch, with a fresh process for every trial.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _argument(metavar: str, help: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=help)


def _option(usage: str, help: str, default: Any = None, **limits: Any) -> Any:
    """`usage` is as the help shows it, such as `--top N`."""
    name, metavar = usage.split()
    return typer.Option(default, name, metavar=metavar, help=help, **limits)


def _flag(names: str, help: str) -> Any:
    return typer.Option(False, *names.split(), help=help)


_CONFIG = _argument("CONFIG", "A YAML file.")
_STUDY = _argument("STUDY", "A study folder, or its config.")
_SETS = _option("--set KEY=VALUE", "Override a setting.")
_PARAMS = _option("--param NAME=VALUE", "Fix a parameter; the others are drawn.")
_JSON = _flag("--json", "Print JSON.")


def _add_running_command(name: str, argument: Any, help: str) -> None:
    """`start` and `resume` take the same options."""

    @app.command(name, help=help)
    def run(
        path: Path = argument,
        n_trials: str | None = _option("--n-trials N", "The total, over all runs."),
        n_jobs: str | None = _option("--n-jobs N", "Trials at once, or auto."),
        sets: list[str] | None = _SETS,
        fresh: bool = _flag("--fresh", "Move the old study aside and start anew."),
        allow_changes: bool = _flag(
            "--allow-changes", "Go on although results may not be comparable."
        ),
        retry_failed: bool = _flag("--retry-failed", "Run the failed trials' parameters again."),
        detach: bool = _flag("--detach", "Return once it is under way, and leave it running."),
    ) -> None:
        views = []
        if detach:  # This comes first, so that the process which only waits imports little.
            from sweeper.cli.detach import detach_process

            views.append(detach_process())
        from sweeper.cli import run_commands

        flags = {"n_trials": n_trials, "n_jobs": n_jobs}
        flagged = [f"{key}={text}" for key, text in flags.items() if text is not None]
        options = run_commands.Options(fresh, allow_changes, retry_failed, views=views)
        command = run_commands.start if name == "start" else run_commands.resume
        command(path, [*(sets or ()), *flagged], options)


_add_running_command("start", _CONFIG, "Run a study, or go on with it.")
_add_running_command("resume", _STUDY, "Go on with a study, from its folder alone.")


@app.command()
def confirm(
    study: Path = _STUDY,
    top: str | None = _option("--top N", "How many finalists; at first 3."),
    seeds: str | None = _option("--seeds N", "How many seeds in all; at first 5."),
    as_json: bool = _JSON,
) -> None:
    """Run the best trials again on fresh seeds, and name the winner."""
    from sweeper.cli import run_commands

    run_commands.confirm(study, top, seeds, as_json=as_json)


@app.command()
def stop(study: Path = _STUDY) -> None:
    """Let running trials finish, and start no more."""
    from sweeper.cli import inspect_commands

    inspect_commands.stop(study)


@app.command()
def add(
    study: Path = _STUDY,
    params: list[str] | None = _PARAMS,
    more: list[str] | None = typer.Argument(None, metavar="[NAME=VALUE]...", hidden=True),
) -> None:
    """Try these parameters next."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="add", assignments=[*(params or ()), *(more or ())])


@app.command()
def cancel(
    study: Path = _STUDY, trial: str = _argument("TRIAL", "Its number, or a waiting trial's name.")
) -> None:
    """End one trial, or withdraw an added one that is waiting."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="cancel", trial=trial)


@app.command("set")
def set_(
    study: Path = _STUDY,
    assignments: list[str] = _argument("KEY=VALUE...", "As in n_jobs=4 space.lr.high=0.1"),
) -> None:
    """Change n_jobs, the budgets, the limits, or bounds and choices."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="set", assignments=assignments)


@app.command()
def check(config: Path = _CONFIG, sets: list[str] | None = _SETS, as_json: bool = _JSON) -> None:
    """Validate a config and print its settings. Runs nothing."""
    from sweeper.cli import inspect_commands

    inspect_commands.check(config, sets or [], as_json=as_json)


@app.command("try")
def try_(
    study: Path = _STUDY,
    trial: str | None = _argument("[TRIAL]", "A number or best; else a random draw.", None),
    params: list[str] | None = _PARAMS,
    sets: list[str] | None = _SETS,
    out: Path | None = _option("--out DIR", "Keep the trial's files here."),
    pdb: bool = _flag("--pdb", "Open the debugger where it fails."),
) -> None:
    """Run one trial in the foreground, and estimate the sweep's cost. Stores nothing."""
    from sweeper.cli import run_commands

    run_commands.try_one(study, trial, params or [], sets or [], out=out, debug=pdb)


@app.command()
def status(
    study: Path = _STUDY,
    as_json: bool = _JSON,
    watch: bool = _flag("--watch", "Go on until the sweep ends."),
) -> None:
    """Show a running or ended study."""
    from sweeper.cli import inspect_commands

    inspect_commands.status(study, as_json=as_json, watch=watch)


@app.command()
def top(
    studies: list[Path] = _argument("STUDY...", "Study folders, or their configs."),
    count: int = _option("-n N", "Trials a study.", 10, min=1),
    as_json: bool = _JSON,
) -> None:
    """Show the best trials of one study, or of several side by side."""
    from sweeper.cli import inspect_commands

    inspect_commands.top(studies, count, as_json=as_json)


@app.command("list")
def list_(
    folder: Path | None = _argument("[FOLDER]", "Where to look; else sweeps.", None),
    as_json: bool = _JSON,
) -> None:
    """List the studies in a folder."""
    from sweeper.cli import inspect_commands

    inspect_commands.list_(folder, as_json=as_json)


@app.command()
def logs(
    study: Path = _STUDY,
    trial: str = _argument("TRIAL", "A number, or best."),
    follow: bool = _flag("--follow -f", "Go on until it ends."),
) -> None:
    """Print a trial's output."""
    from sweeper.cli import inspect_commands

    inspect_commands.logs(study, trial, follow=follow)


@app.command()
def show(
    study: Path = _STUDY,
    trial: str = _argument("[TRIAL]", "A number, or best.", "best"),
    as_json: bool = _JSON,
) -> None:
    """Print what repeats a trial without Sweeper."""
    from sweeper.cli import inspect_commands

    inspect_commands.show(study, trial, as_json=as_json)


@app.command()
def explain(
    study: Path = _STUDY,
    at: str | None = _option("--at NAME=VALUE", "Predict for another value of `compare`."),
    as_json: bool = _JSON,
) -> None:
    """Say what matters, which ranges are good, and whether more budget is worth it."""
    from sweeper.cli import inspect_commands

    inspect_commands.explain(study, at, as_json=as_json)


@app.command()
def report(study: Path = _STUDY) -> None:
    """Write the study's report.html."""
    from sweeper.cli import inspect_commands

    inspect_commands.report(study)


@app.command()
def ui(
    folder: Path = _argument("[FOLDER]", "A folder of studies, or one study.", Path("sweeps")),
    port: int | None = _option("--port N", "0 for any.", min=0, max=65535),
    no_browser: bool = _flag("--no-browser", "Open no browser."),
) -> None:
    """Serve a live page for watching and steering studies."""
    from sweeper.ui.server import serve

    serve(folder, port, open_browser=not no_browser)


@app.command("doctor")
def doctor_(as_json: bool = _JSON) -> None:
    """Try Sweeper's promises on this machine and its GPUs."""
    from sweeper.cli import doctor

    doctor.doctor(as_json=as_json)


def main() -> None:
    # Looking for garbage as often as Python does would take a quarter of the time of the imports.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with reporting_errors():
        app(prog_name="sweep")


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns errors into messages and exit statuses."""
    try:
        yield
    except SweeperError as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
