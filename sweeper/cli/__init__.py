"""The `sweep` command: its arguments. What it does is imported late, so that `--help` is quick."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sweeper.errors import ConfigError, SweeperError

if TYPE_CHECKING:
    from sweeper.views.events import View

app = typer.Typer(
    name="sweep",
    help="Hyperparameter sweeps for PyTorch, with a fresh process for every trial.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Study = Annotated[Path, typer.Argument(metavar="STUDY", help="A study folder, or its config.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")
]
Trials = Annotated[
    str | None, typer.Option("--n-trials", metavar="N", help="The total, over all runs.")
]
Jobs = Annotated[str | None, typer.Option("--n-jobs", metavar="N", help="Trials at once, or auto.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Move the old study aside and start anew.")]
AllowChanges = Annotated[
    bool, typer.Option("--allow-changes", help="Go on although results may not be comparable.")
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Run the failed trials' parameters again.")
]
Detach = Annotated[
    bool, typer.Option("--detach", help="Return once it is under way, and leave it running.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def start(
    config: Config,
    n_trials: Trials = None,
    n_jobs: Jobs = None,
    sets: Sets = None,
    fresh: Fresh = False,
    allow_changes: AllowChanges = False,
    retry_failed: RetryFailed = False,
    detach: Detach = False,
) -> None:
    """Run a study, or go on with it."""
    views = _detached() if detach else ()
    from sweeper.cli import run_commands

    options = run_commands.Options(fresh, allow_changes, retry_failed, views=views)
    run_commands.start(config, _assignments(sets, n_trials, n_jobs), options)


@app.command()
def resume(
    study: Study,
    n_trials: Trials = None,
    n_jobs: Jobs = None,
    sets: Sets = None,
    fresh: Fresh = False,
    allow_changes: AllowChanges = False,
    retry_failed: RetryFailed = False,
    detach: Detach = False,
) -> None:
    """Go on with a study, from its folder alone."""
    views = _detached() if detach else ()
    from sweeper.cli import run_commands

    options = run_commands.Options(fresh, allow_changes, retry_failed, views=views)
    run_commands.resume(study, _assignments(sets, n_trials, n_jobs), options)


@app.command()
def confirm(
    study: Study,
    top: Annotated[
        str | None, typer.Option("--top", metavar="N", help="How many finalists; at first 3.")
    ] = None,
    seeds: Annotated[
        str | None, typer.Option("--seeds", metavar="N", help="How many seeds in all; at first 5.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the best trials again on fresh seeds, and name the winner."""
    from sweeper.cli import run_commands

    run_commands.confirm(study, top, seeds, as_json=as_json)


@app.command()
def stop(study: Study) -> None:
    """Let running trials finish, and start no more."""
    from sweeper.cli import inspect_commands

    inspect_commands.stop(study)


@app.command()
def add(
    study: Study,
    params: Annotated[
        list[str] | None,
        typer.Option("--param", metavar="NAME=VALUE", help="A parameter; the others are drawn."),
    ] = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", hidden=True)
    ] = None,
) -> None:
    """Try these parameters next."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="add", assignments=[*(params or ()), *(more or ())])


@app.command()
def cancel(
    study: Study,
    trial: Annotated[
        str, typer.Argument(metavar="TRIAL", help="Its number, or a waiting trial's name.")
    ],
) -> None:
    """End one trial, or withdraw an added one that is waiting."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="cancel", trial=trial)


@app.command("set")
def set_(
    study: Study,
    assignments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="As in n_jobs=4 space.lr.high=0.1")
    ],
) -> None:
    """Change n_jobs, the budgets, the limits, or bounds and choices."""
    from sweeper.cli import inspect_commands

    inspect_commands.steer(study, kind="set", assignments=assignments)


@app.command()
def check(config: Config, sets: Sets = None, as_json: Json = False) -> None:
    """Validate a config and print its settings. Runs nothing."""
    from sweeper.cli import inspect_commands

    inspect_commands.check(config, sets or [], as_json=as_json)


@app.command("try")
def try_(
    study: Study,
    trial: Annotated[
        str | None, typer.Argument(metavar="[TRIAL]", help="A number or best; else a random draw.")
    ] = None,
    params: Annotated[
        list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="Fix a parameter.")
    ] = None,
    sets: Sets = None,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Keep the trial's files here.")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger where it fails.")] = False,
) -> None:
    """Run one trial in the foreground, and estimate the sweep's cost. Stores nothing."""
    from sweeper.cli import run_commands

    run_commands.try_one(study, trial, params or [], sets or [], out=out, debug=pdb)


@app.command()
def status(
    study: Study,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on until the sweep ends.")] = False,
) -> None:
    """Show a running or ended study."""
    from sweeper.cli import inspect_commands

    inspect_commands.status(study, as_json=as_json, watch=watch)


@app.command()
def top(
    studies: Annotated[
        list[Path], typer.Argument(metavar="STUDY...", help="Study folders, or their configs.")
    ],
    count: Annotated[int, typer.Option("-n", metavar="N", min=1, help="Trials a study.")] = 10,
    as_json: Json = False,
) -> None:
    """Show the best trials of one study, or of several side by side."""
    from sweeper.cli import inspect_commands

    inspect_commands.top(studies, count, as_json=as_json)


@app.command("list")
def list_(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="Where to look; else sweeps.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the studies in a folder."""
    from sweeper.cli import inspect_commands

    inspect_commands.list_(folder, as_json=as_json)


@app.command()
def logs(
    study: Study,
    trial: Annotated[str, typer.Argument(metavar="TRIAL", help="A number, or best.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print a trial's output."""
    from sweeper.cli import inspect_commands

    inspect_commands.logs(study, trial, follow=follow)


@app.command()
def show(
    study: Study,
    trial: Annotated[str, typer.Argument(metavar="[TRIAL]", help="A number, or best.")] = "best",
    as_json: Json = False,
) -> None:
    """Print what repeats a trial without Sweeper."""
    from sweeper.cli import show_command

    show_command.show(study, trial, as_json=as_json)


@app.command()
def explain(
    study: Study,
    at: Annotated[
        str | None,
        typer.Option("--at", metavar="NAME=VALUE", help="Predict for another value of `compare`."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what matters, which ranges are good, and whether more budget is worth it."""
    from sweeper.cli import inspect_commands

    inspect_commands.explain(study, at, as_json=as_json)


@app.command()
def report(study: Study) -> None:
    """Write the study's report.html."""
    from sweeper.cli import inspect_commands

    inspect_commands.report(study)


@app.command()
def ui(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="A folder of studies, or one study.")
    ] = Path("sweeps"),
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=0, max=65535, help="0 for any.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Open no browser.")] = False,
) -> None:
    """Serve a live page for watching and steering studies."""
    from sweeper.ui.server import serve

    serve(folder, port, open_browser=not no_browser)


@app.command("doctor")
def doctor_(as_json: Json = False) -> None:
    """Try Sweeper's promises on this machine and its GPUs."""
    from sweeper.cli import doctor

    doctor.doctor(as_json=as_json)


def _detached() -> "tuple[View]":
    from sweeper.cli.detach import detach

    return (detach(),)


def _assignments(sets: list[str] | None, n_trials: str | None, n_jobs: str | None) -> list[str]:
    flags = {"n_trials": n_trials, "n_jobs": n_jobs}
    return [*(sets or ()), *(f"{key}={text}" for key, text in flags.items() if text is not None)]


def main() -> None:
    with reporting_errors():
        app(prog_name="sweep")


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns errors into messages and exit statuses."""
    try:
        yield
    except SweeperError as error:
        from sweeper.formatting import printable

        print("\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
