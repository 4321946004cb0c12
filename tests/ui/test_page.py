"""The live page in Chromium. One browser, one server and one running sweep serve all the jobs."""

import json
import signal
from pathlib import Path

import pytest

from tests.browser import column, watched_page
from tests.project import wait_until
from tests.ui.test_server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{x}"

# The first four trials end by themselves. A later one takes a step when the test makes its file.
LIVE = f"""
    import itertools, os, time

    def objective(trial):
        x = trial.params["x"]
        print({HOSTILE!r})
        if trial.number == 1:
            raise ValueError({HOSTILE!r})
        for step in itertools.count():
            while trial.number > 3 and step and not os.path.exists(f"step{{step}}"):
                if os.path.exists("end"):
                    return x
                time.sleep(0.02)
            print("at step", step)
            trial.log({{"accuracy": step / 8}}, step=step)
            trial.report(x + 1 / (1 + step), step)
            if trial.number <= 3 and step == 2:
                return x
"""
ENDED = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in range(2):
            trial.report(x + 1 / (1 + step), step)
        return x + trial.seed % 10 / 100
"""


def test_a_user_follows_and_steers_a_running_sweep(project, browser):
    project.write("ended.py", ENDED)
    ended = {"objective": "ended.py:objective", "budget": "3x", "confirm": {"top": 2, "seeds": 2}}
    project.write("ended.yaml", json.dumps(ended | {"sampler": "random", "seed": 1}))
    space = {"x": {"low": 0.0, "high": 1.0}, "kind": ["a", HOSTILE]}
    project.config(LIVE, space=space, n_trials=50, pruner="none", seed=1)
    sweep, server = project.start(), Server(project, "--port", 0)
    project.sweep("start", "ended.yaml")
    wait_until(lambda: "trial 4 started" in sweep.output())
    origin = f"http://127.0.0.1:{server.port}"

    with watched_page(browser, viewport={"width": 1280, "height": 720}) as page:
        page.goto(f"{origin}/?token={server.token}")
        for job in (
            overlay_two_studies,
            read_a_budget_and_a_confirmation,
            keep_zoom_sorting_and_focus_while_reports_arrive,
            overlay_two_trials,
            read_a_failed_trial_and_a_live_log,
            add_a_trial_like_another_and_raise_n_jobs,
            cancel_a_trial_by_keyboard,
            change_the_space,
            use_a_narrow_dark_window,
        ):
            job(page, project)
        assert page.locator("img").count() == 0
        assert page.errors == []
        assert all(url.startswith(f"{origin}/") for url in page.requested)

        sweep.send_signal(signal.SIGSTOP)
        page.wait_for_selector("header .dot:text-is('suspended')")
        sweep.send_signal(signal.SIGCONT)
        page.click("text=Stop")
        page.click("dialog >> text=Stop the sweep")
        page.wait_for_selector("#toast >> text=no more will start")
        page.wait_for_selector("header >> text=it stops once the running trials end")
        page.click("text=Add a trial")
        page.wait_for_selector("dialog >> text=The sweep is stopping, so this applies to the next")
        Path("end").touch()
        page.wait_for_selector("dialog >> text=The sweep is stopped, so this applies to the next")
        assert sweep.wait() == 0

        server.process.terminate()
        page.wait_for_selector("#alert >> text=The server is gone")
        assert page.inner_text("h1") == "demo"


def go(page, address, title):
    page.evaluate("address => location.hash = address", address)
    page.wait_for_selector(f"h1:text-is('{title}')")


def plotted(page, section, expression):
    """Waits until the expression is true of the section's Plotly element, `plot`."""
    plot = f"document.querySelector('#{section} .js-plotly-plot')"
    return page.wait_for_function(f"(plot => plot && {expression})({plot})").json_value()


def apply_settings(page, values):
    page.click("text=Settings")
    for name, text in values.items():
        page.fill(f"dialog [name='{name}']", text)
    page.click("dialog >> text=Apply")


def overlay_two_studies(page, project):
    page.wait_for_selector("#studies table")
    assert "token" not in page.url
    assert column(page, "study", "studies") == ["demo", "ended", "ended/confirmation"]
    assert column(page, "state", "studies")[:2] == ["running", "finished"]
    assert "single run" in page.inner_text("#studies tr[data-key=demo]")
    assert "mean of" in page.inner_text("#studies tr[data-key=ended]")
    page.check("[aria-label='Choose demo']")
    page.check("[aria-label='Choose ended']")
    page.click("text=Overlay 2")
    lines = plotted(page, "progress", "plot.data.map((line) => [line.name, line.y.at(-1)])")
    trials = {name: project.trials(f"sweeps/{name}") for name in ("demo", "ended")}
    lowest = {name: min(t["values"] for t in trials[name] if t["values"])[0] for name in trials}
    assert dict(lines) == lowest
    assert column(page, "demo", "compared")[0] == str(project.status()["best"]["number"])
    page.select_option("#progress select >> nth=0", "minutes since the first trial")
    page.reload()
    plotted(page, "progress", "plot.layout.xaxis.title.text.startsWith('minutes')")


def read_a_budget_and_a_confirmation(page, project):
    go(page, "study=ended", "ended")
    confirmed = project.status("sweeps/ended")["confirmed"]
    assert "of 3 full trainings" in page.inner_text("#outcomes")
    assert page.inner_text("#verdict tr.leads a") == f"trial {confirmed['winner']}"
    values = [value for candidate in confirmed["candidates"] for value in candidate["values"]]
    assert plotted(page, "confirmation", "plot.data[0].y") == values
    apply_settings(page, {"budget": "5x"})
    page.wait_for_selector("#toast >> text=next run")
    page.wait_for_selector("#outcomes >> text=of 5 full trainings")


def keep_zoom_sorting_and_focus_while_reports_arrive(page, project):
    go(page, "study=demo", "demo")
    page.wait_for_selector("#curves .trace", state="attached")
    page.wait_for_selector("body[aria-busy=false]")
    assert page.locator(".modebar").count() == 0
    box = page.locator("#curves .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 120, steps=3)
    page.mouse.up()
    zoom = plotted(
        page, "curves", "plot.layout.xaxis.autorange === false && plot.layout.xaxis.range"
    )
    page.eval_on_selector("#trials th[data-key=trial] button", "b => (b.click(), b.click())")
    page.eval_on_selector("#trials tbody a", "link => link.focus({preventScroll: true})")

    Path("step1").touch()
    plotted(page, "curves", "plot.data.find((line) => line.name === 'running').x.length === 2")
    assert plotted(page, "curves", "plot._fullLayout.xaxis.range") == zoom
    assert column(page, "trial") == ["4", "3", "2", "1", "0"]
    assert page.evaluate("document.activeElement.textContent") == "4"
    page.wait_for_selector("#running td:text-is('0.125')")
    page.click("#curves >> text=Reset zoom")
    plotted(page, "curves", "plot._fullLayout.xaxis.autorange")

    page.reload()  # As from a bookmark, which has no token.
    page.wait_for_selector("#trials table")
    assert column(page, "trial") == ["4", "3", "2", "1", "0"]


def overlay_two_trials(page, project):
    page.check("[aria-label='Choose trial 0']")
    page.check("[aria-label='Choose trial 4']")
    page.click("text=Overlay 2")
    page.wait_for_selector("h1:text-is('2 trials overlaid')")
    page.select_option("#curves select", "accuracy")
    lines = "plot.data[0].y[0] === 0 && plot.data.map((line) => [line.name, line.y])"
    assert dict(plotted(page, "curves", lines)) == {
        "trial 0": [0, 0.125, 0.25],
        "trial 4": [0, 0.125],
    }
    assert "x" in page.locator("tr.differs th").all_inner_texts()


def read_a_failed_trial_and_a_live_log(page, project):
    go(page, "study=demo&trial=1", "Trial 1")
    assert f"ValueError: {HOSTILE}" in page.inner_text("#reason pre")
    assert HOSTILE in page.inner_text("#log pre")
    go(page, "study=demo&trial=4", "Trial 4")
    assert "at step 2" not in page.inner_text("#log pre")
    Path("step2").touch()
    page.wait_for_selector("#log pre:has-text('at step 2')")
    plotted(page, "curves", "plot.data[0].x.length === 3")


def add_a_trial_like_another_and_raise_n_jobs(page, project):
    go(page, "study=demo&trial=2", "Trial 2")
    page.click("text=Add a trial like this")
    page.select_option("dialog [name=kind]", json.dumps(HOSTILE))
    page.click("dialog button:text-is('Add')")
    page.wait_for_selector("dialog", state="detached")
    go(page, "study=demo", "demo")
    page.wait_for_selector("header >> text=1 added trial waiting")
    apply_settings(page, {"n_jobs": "2", "n_trials": "40"})
    page.wait_for_selector("dialog", state="detached")
    page.wait_for_selector("#outcomes >> text=4 of 40 trials")
    wait_until(lambda: column(page, "trial", "running") == ["4", "5"])
    wait_until(lambda: column(page, "kind", "running")[1] == HOSTILE)
    trials = project.trials()
    assert trials[5]["params"] == {"x": trials[2]["params"]["x"], "kind": HOSTILE}


def cancel_a_trial_by_keyboard(page, project):
    page.focus("[aria-label='Cancel trial 4']")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("#trials tr[data-key='4'] >> text=cancelled")
    wait_until(lambda: column(page, "trial", "running") == ["5", "6"])


def change_the_space(page, project):
    page.click("text=Settings")
    page.fill("dialog [name='space.x.low']", "5")
    page.wait_for_selector("dialog [role=alert] >> text=must not be above `high`")
    page.fill("dialog [name='space.x.high']", "6")
    page.fill("dialog [name='space.kind']", "new")
    page.fill("dialog [name=n_jobs]", "3")
    page.wait_for_selector("dialog button.primary:enabled")
    page.keyboard.press("Enter")
    page.wait_for_selector("#running tr[data-key='7'] >> text=new")
    assert 5 <= project.trials()[7]["params"]["x"] <= 6


def use_a_narrow_dark_window(page, project):
    page.set_viewport_size({"width": 380, "height": 720})
    page.emulate_media(color_scheme="dark")
    page.locator("#history").scroll_into_view_if_needed()
    plotted(page, "history", "plot.layout.width < 380 && plot.layout.paper_bgcolor === '#181e28'")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
