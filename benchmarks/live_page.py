"""How soon `sweep ui` shows things, in headless Chromium on the same machine."""

import json
import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from contenders import WORKLOADS
from probes import SWEEP

_WINDOW = {"width": 1440, "height": 900}
_LAST_STEP = "document.querySelector('#curves .plot')?.data?.[0].x.at(-1)"
# The page notes the time itself, since it answers no question while it draws the next plot.
_NOTE_OPENING = """new MutationObserver(() => {
    const parts = ["#history .point", "#curves .trace", "#trials tbody tr"];
    if (parts.every((part) => document.querySelector(part))) window.opened ??= performance.now();
}).observe(document, {childList: true, subtree: true})"""


def report_delays(count=20):
    """Seconds from a trial's call of `report` until its point is in the plot of the curves."""
    start = _start("clock_objective", n_trials=1)
    with _running(start), _browser() as browser, _server() as address:
        page = browser.new_page(viewport=_WINDOW)
        page.set_default_timeout(120_000)
        page.goto(f"{address}#study=demo")
        page.wait_for_function(f"{_LAST_STEP} >= 0")
        # Only reports that are made once the page has loaded are timed.
        reports = Path("sweeps/demo/trials/0000/files")
        first = len(list(reports.iterdir())) + 1
        delays = []
        for step in range(first, first + count):
            page.wait_for_function(f"{_LAST_STEP} >= {step}", polling=20)
            reported = (reports / str(step)).read_text()
            delays.append(time.time() - float(reported))
        return delays


def opening_times(rounds=5, real=100, copies=100):
    """Seconds from opening the study's address until its table, history and curves are drawn."""
    make_large_study(real, copies)
    times = {"a server that has just started": [], "a server that has read it": []}
    with _browser() as browser:
        for _ in range(rounds):
            with _server() as address:
                for each in times.values():
                    with browser.new_context(viewport=_WINDOW) as context:
                        page = context.new_page()
                        page.set_default_timeout(120_000)
                        page.add_init_script(_NOTE_OPENING)
                        page.goto(f"{address}#study=demo")
                        each.append(page.wait_for_function("window.opened").json_value() / 1000)
                        assert f"of {real * copies:,}" in page.inner_text("#trials footer")
                        page.wait_for_function("studies.get('demo').study.data.explanations")
    return {name: statistics.median(each) for name, each in times.items()}


def make_large_study(real, copies):
    """A real sweep's trials, copied over and over, which saves minutes."""
    subprocess.run(_start("curve_objective", n_trials=real), check=True, capture_output=True)
    folder = Path("sweeps/demo")
    entries = list(map(json.loads, (folder / "journal.log").read_text().splitlines()))
    with (folder / "journal.log").open("a") as journal:
        for shift in range(real, real * copies, real):
            for entry in entries:
                if "trial_id" in entry:
                    print(
                        json.dumps({**entry, "trial_id": entry["trial_id"] + shift}), file=journal
                    )
                elif "intermediate_values" in entry:  # This entry makes a trial.
                    print(json.dumps(entry), file=journal)
            for number in range(real):
                source, copy = (folder / f"trials/{n:04d}" for n in (number, number + shift))
                shutil.copytree(source, copy)


def _start(objective, n_trials):
    shutil.copy(WORKLOADS, ".")
    config = {"objective": f"workloads.py:{objective}", "n_trials": n_trials}
    Path("demo.yaml").write_text(json.dumps(config | {"sampler": "random", "pruner": "none"}))
    return [SWEEP, "start", "demo.yaml"]


@contextmanager
def _running(command):
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    try:
        yield process
    finally:
        process.terminate()
        process.communicate()


@contextmanager
def _server():
    with _running([SWEEP, "ui", "--no-browser", "--port", "0"]) as server:
        yield server.stdout.readline().strip()


@contextmanager
def _browser():
    from playwright.sync_api import sync_playwright

    arguments = [
        "--enable-unsafe-swiftshader",
        "--host-resolver-rules=MAP * ~NOTFOUND,EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
