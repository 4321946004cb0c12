import itertools
from contextlib import contextmanager

import pytest

from sweeper.views.report import write_report
from tests.browser import column, watched_page

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)><b>$name %{x}"
PLOTS = {"history", "curves", "parallel", "importance", "slice", "memory", "timeline"}


@contextmanager
def opened(browser, path, **options):
    """The drawn page. It must log no error, and ask for nothing but its own file."""
    with watched_page(browser, offline=True, **options) as page:
        page.goto(path.as_uri())
        page.wait_for_selector("body[aria-busy=false]")
        yield page
    assert page.errors == []
    assert page.requested == [path.as_uri()]


def drawn(page):
    sections = page.locator("section:has(.trace path, .y-axis .tick):visible")
    return set(sections.evaluate_all("all => all.map(section => section.id)"))


def test_a_sweeps_report_draws_its_plots_offline_and_keeps_text_as_text(project, browser):
    project.run(
        f"""
        import optuna

        HOSTILE = {HOSTILE!r}

        def objective(trial):
            x = trial.suggest_float("x", 1e-3, 1, log=True)
            trial.suggest_categorical(HOSTILE, [HOSTILE, None])
            trial.set_user_attr(HOSTILE, HOSTILE)
            for step in range(3):
                trial.report(x / (step + 1), step)
                trial.log({{HOSTILE: float("nan") if step == 1 else x}}, step=step)
            if trial.number in (2, 5):
                raise ValueError(HOSTILE)
            if trial.number == 3:
                raise optuna.TrialPruned()
            return x
        """,
        n_trials=12,
        seed=1,
        pruner="none",
    )
    best = project.status()["best"]["number"]
    with opened(browser, project.path / "sweeps/demo/report.html") as page:
        assert drawn(page) == PLOTS
        assert page.locator("#history .point").count() == 10
        assert "pruned" in page.text_content("#history .legend")
        assert "An open circle is a trial's last report." in page.inner_text("#history .note")
        assert page.locator("#curves .scatterlayer .trace").count() == 12

        assert "2 × error" in page.inner_text("#failures summary")
        assert f"ValueError: {HOSTILE}" in page.inner_text("#failures pre")
        assert HOSTILE in page.inner_text("#best")
        assert HOSTILE in page.inner_text("#trials thead")
        page.select_option("#curves select", index=1)
        page.wait_for_selector("body[aria-busy=false]")
        assert page.text_content("#curves .ytitle") == HOSTILE
        page.locator("#history .point").first.hover(force=True)
        assert HOSTILE[:30] in page.text_content("#history .hovertext")
        assert page.locator("img").count() == 0

        assert column(page, "trial")[0] == str(best)
        page.click("#trials th[data-key=trial] button")
        assert column(page, "trial") == [str(number) for number in range(12)]
        page.fill("#trials [type=search]", "valueerror")
        assert column(page, "trial") == ["2", "5"]

        page.click("#best a")
        page.wait_for_selector(f"h1:text-is('Trial {best}')")
        page.wait_for_selector("#curves .trace", state="attached")
        assert (project.path / "sweeps/demo" / page.get_attribute("#log a", "href")).is_file()


def test_with_no_completed_trial_the_report_says_why(project, browser):
    project.run("def objective(trial): 1 / 0", n_trials=2, status=1)
    with opened(browser, project.path / "sweeps/demo/report.html") as page:
        assert "No trial has completed." in page.inner_text("#best")
        assert "ZeroDivisionError" in page.inner_text("#failures pre")
        assert "timeline" in drawn(page)
        assert column(page, "outcome") == ["error", "error"]


def test_parallel_axes_place_numbers_by_value_and_can_be_read_in_a_narrow_window(stage, browser):
    choices = {
        "batch_size": [1, 2, 10],
        "model.weight_decay": [1e-5, 1e-4, 1e-2],
        "max_depth": [None, 2, 10],
        "optimizer": ["adamw", "shampoo", "sgd"],
        "warmup_steps": [9, 10, 1000],
    }
    rows = [{name: values[n % 3] for name, values in choices.items()} for n in range(6)]
    study = stage.study(*(stage.trial(n, float(n), params=row) for n, row in enumerate(rows)))
    with opened(browser, write_report(study), viewport={"width": 400, "height": 800}) as page:
        axes = page.eval_on_selector("#parallel .plot", "plot => plot.data[0].dimensions")
        places = {axis["label"]: sorted(set(axis["values"])) for axis in axes}
        assert places["batch_size"] == [1, 2, 10] and places["max_depth"][1:] == [2, 10]
        assert places["model.weight_decay"] == pytest.approx([-5, -4, -2])
        assert axes[2]["ticktext"] == ["None", "2", "10"]
        texts = page.locator("#parallel :is(.axis-title, .tick text)")
        boxes = texts.evaluate_all("all => all.map((each) => each.getBoundingClientRect())")
        plot = page.eval_on_selector("#parallel .plot", "plot => plot.getBoundingClientRect()")
        assert len(boxes) > 20
        assert all(plot["left"] <= box["left"] and box["right"] <= plot["right"] for box in boxes)
        for a, b in itertools.combinations(boxes, 2):
            edges = (("left", "right"), ("top", "bottom"))
            assert any(a[end] <= b[start] or b[end] <= a[start] for start, end in edges)
        assert "Scroll sideways" in page.inner_text("#parallel .note")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_study_without_trials_has_a_report(stage, browser):
    with opened(browser, write_report(stage.study())) as page:
        assert "No trial has started." in page.inner_text("#outcomes")


def test_several_objectives_get_a_pareto_plot_and_a_long_table_gets_pages(stage, browser):
    stage.directions = ("minimize", "maximize")
    trials = [stage.trial(n, float(n), float(n % 3), params={"x": n}) for n in range(60)]
    with opened(browser, write_report(stage.study(*trials))) as page:
        assert "pareto" in drawn(page)
        assert page.locator("tr.leads td:nth-child(2)").all_inner_texts() == ["0", "1", "2"]
        page.click("#next")
        assert column(page, "trial") == [str(number) for number in range(50, 60)]


def test_the_page_of_a_resumed_trial_says_so_once(stage, browser):
    history = [{"outcome": "interrupted", "seconds": 1, "first_step": step} for step in (1, 5)]
    with opened(browser, write_report(stage.study(stage.trial(0, 1.0, history=history)))) as page:
        page.click("#trials tbody a")
        page.wait_for_selector("#facts dt")
        assert page.locator("#facts dt").all_inner_texts().count("resumed") == 1
