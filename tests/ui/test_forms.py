"""The page's forms and bookmarks in Chromium, behind a proxy. One study serves all the jobs."""

import pytest

from tests.browser import column, watched_page
from tests.cli.test_steering import steer, stored_settings
from tests.ui.proxy import proxy_to
from tests.ui.test_page import apply_settings, go, plotted
from tests.ui.test_server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OBJECTIVE = """
    def objective(trial):
        for step in range(2):
            trial.log({"accuracy": 1 + step}, step=step)
            trial.report(trial.params["x"] + 1, step)
        return trial.params["x"] + 1
"""


def test_a_user_steers_and_bookmarks_through_a_proxy(project, browser):
    space = {"x": {"low": 0.0, "high": 1.0}, "size": [8, 64]}
    project.run(OBJECTIVE, space=space, n_trials=2, pruner="none")
    server = Server(project, "--port", 0)
    with proxy_to(server.port) as proxy, watched_page(browser) as page:
        for query in ("", "?token=wrong"):
            assert page.goto(proxy.address + query).status == 403
        page.goto(f"{proxy.address}?token={server.token}#study=demo")
        page.wait_for_selector("h1:text-is('demo')")
        assert page.evaluate("fetch('api/studies').then((answer) => answer.status)") == 403
        for job in (
            choices_are_read_as_in_a_config_and_shown_first,
            an_open_form_undoes_no_other_change,
            a_form_sent_twice_adds_one_trial_which_can_be_withdrawn,
            a_bookmark_of_an_overlay_has_its_choices,
        ):
            job(page, project, proxy)
        assert [error for error in page.errors if "the server responded" not in str(error)] == []
        assert all(url.startswith(proxy.address) for url in page.requested)
        server.process.terminate()
        page.wait_for_selector("#alert >> text=The server is gone")


def choices_are_read_as_in_a_config_and_shown_first(page, project, proxy):
    page.click("text=Settings")
    page.wait_for_selector("dialog >> text=The sweep has finished, so this applies to the next run")
    assert page.is_disabled("dialog >> text=Apply")
    for typed, understood in (
        ("1, 2, 4", "3 choices (1, 2, 4)"),
        ("[[16, 32]]", "1 choice ([16, 32])"),
        ("[16, 32]", "2 choices (16, 32)"),
    ):
        page.fill("dialog [name='space.size']", typed)
        page.wait_for_selector(f".understood:has-text('is now {understood}')")
    assert stored_settings()["space"]["size"] == [8, 64]
    page.click("dialog >> text=Apply")
    page.wait_for_selector("dialog", state="detached")
    assert stored_settings()["space"]["size"] == [16, 32]


def an_open_form_undoes_no_other_change(page, project, proxy):
    page.reload()
    page.click("text=Settings")
    steer("set", "retries=3", "space.x.high=2", "space.size=[16, 32, 128]")
    page.fill("dialog [name='space.size']", "[16, 32, 48]")
    page.wait_for_selector("dialog >> text=space.size has been changed to [16, 32, 128] meanwhile")
    assert page.is_disabled("dialog >> text=Apply")
    page.fill("dialog [name='space.size']", "[16, 32]")
    page.fill("dialog [name='space.x.low']", "0.5")
    page.click("dialog >> text=Apply")
    page.wait_for_selector("dialog", state="detached")
    settings = stored_settings()
    assert (settings["retries"], settings["space"]["size"]) == (3, [16, 32, 128])
    assert settings["space"]["x"] == {"low": 0.5, "high": 2, "type": "float"}
    apply_settings(page, {"n_trials": "7"})
    page.wait_for_selector("#outcomes >> text=2 of 7 trials")


def a_form_sent_twice_adds_one_trial_which_can_be_withdrawn(page, project, proxy):
    page.click("text=Add a trial")
    page.fill("dialog [name=x]", "0.75")
    proxy.loses_answers = True
    page.click("dialog button:text-is('Add')")
    page.wait_for_selector("dialog >> text=No answer came")
    proxy.loses_answers = False
    page.click("dialog button:text-is('Add')")
    page.wait_for_selector("#toast >> text=added before")
    [waiting] = project.status()["waiting"]
    page.wait_for_selector(f"#waiting >> text={waiting['name']}")
    assert column(page, "parameters", "waiting") == ["x=0.75"]
    page.click("#waiting button")
    page.click("dialog >> text=Withdraw the trial")
    page.wait_for_selector("#waiting", state="hidden")
    assert "waiting" not in project.status()


def a_bookmark_of_an_overlay_has_its_choices(page, project, proxy):
    drawn = "plot.layout.yaxis.title.text === '{}' && plot.layout.yaxis.type === '{}'".format
    go(page, "study=demo&trial=1&trial=0", "2 trials overlaid")
    page.select_option("#curves select", "accuracy")
    page.check("#curves >> text=log scale")
    plotted(page, "curves", drawn("accuracy", "log"))
    bookmark = page.url
    go(page, "study=demo&trial=1&trial=0", "2 trials overlaid")
    plotted(page, "curves", drawn("value", "linear"))
    assert page.input_value("#curves select") == "value"
    page.goto("about:blank")
    page.requested.clear()
    page.goto(bookmark)
    plotted(page, "curves", drawn("accuracy", "log"))
    assert plotted(page, "curves", "plot.data.map((line) => line.name)") == ["trial 1", "trial 0"]
    assert page.input_value("#curves select") == "accuracy"
