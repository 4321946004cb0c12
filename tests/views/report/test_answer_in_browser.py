"""What the report highlights, before a verdict and after it. The live page shares this code."""

import pytest

from sweeper.access.reading import read_study
from sweeper.views.report import write_report
from sweeper.views.summary import print_summary
from tests.browser import column
from tests.views.report.test_in_browser import opened

pytestmark = pytest.mark.slow

GREEN = "#059669"
SEARCH = {"space": {"x": [1, 2, 3]}, "defaults": {"x": 3}, "sampler": "grid", "pruner": "none"}


def traces(page, section):
    return page.eval_on_selector(f"#{section} .js-plotly-plot", "plot => plot.data")


def in_green(page, section):
    styled = ((each, each.get("marker") or each["line"]) for each in traces(page, section))
    return [each for each, style in styled if style["color"] == GREEN and each["x"]]


@pytest.mark.parametrize(("truly_best", "title"), [(2, "Use trial"), (3, "Keep your defaults")])
def test_only_what_the_verdict_says_to_use_is_highlighted(sweeps, browser, truly_best, title):
    def objective(trial):
        x = trial.params["x"]
        if not (sweeps.folder / "confirmation").exists():
            return x  # The search's luck is with 1.
        return 5 + 2 * (x != truly_best) + trial.seed * x % 997 / 10_000

    sweeps.run(objective, **SEARCH, confirm={"top": 2, "seeds": 3})
    [number] = [trial.number for trial in sweeps.study.trials if trial.params["x"] == truly_best]
    values = [run.values[0] for run in sweeps.runs if run.params["x"] == truly_best]
    mean = pytest.approx(sum(values) / 3, abs=1e-4)
    with opened(browser, write_report(sweeps.study)) as page:
        assert page.inner_text("#best h2").startswith(title)
        assert float(page.inner_text("#best strong")) == mean
        assert f"trial {number} over 3 fresh seeds" in page.inner_text("#best")
        assert page.locator("#best dd").all_inner_texts() == [str(truly_best)]
        links = page.locator("tr.leads a").evaluate_all("all => all.map((a) => a.hash)")
        assert links == [f"#trial={number}"] * 2
        assert float(column(page, "mean on fresh seeds")[0]) == mean
        dot, line = in_green(page, "history")
        assert (dot["x"], line["y"]) == ([number], [mean, mean])
        assert [each["y"] for each in in_green(page, "confirmation")] == [[mean]]
        [lines] = traces(page, "parallel")
        pairs = zip(lines["dimensions"][0]["values"], lines["line"]["color"], strict=True)
        assert [x for x, colour in pairs if colour == 1] == [truly_best]

    runs = read_study(sweeps.folder / "confirmation")
    with opened(browser, write_report(runs)) as page:
        assert page.locator("tr.leads").count() == 0 and not in_green(page, "history")
        rows = zip(*(column(page, name) for name in ("trial", "finalist", "seed")), strict=True)
        assert set(rows) == {
            (str(run.number), f"trial {run.user_attrs['sweeper_confirms']}", str(run.record.seed))
            for run in runs.trials
        }


def test_before_a_verdict_the_value_is_a_single_runs_and_the_advice_is_the_summarys(
    sweeps, browser, capsys
):
    space = {"x": {"low": 1.0, "high": 2.0}}
    sweeps.run(lambda trial: min(trial.params["x"], 1.0), space=space, n_trials=6)
    capsys.readouterr()
    print_summary(sweeps.study)
    with opened(browser, write_report(sweeps.study)) as page:
        assert "1 in a single run of trial 0" in page.inner_text("#best")
        [advice] = page.locator("#advice p").all_inner_texts()
        assert "the same value" in advice and advice in " ".join(capsys.readouterr().out.split())


def test_each_parameter_has_its_effect_with_a_band_under_the_trials(sweeps, browser):
    def objective(trial):
        return (trial.params["x"] - 2) ** 2 + (trial.params["kind"] == "b")

    space = {"x": {"low": 1.0, "high": 4.0}, "kind": ["a", "b"]}
    sweeps.run(objective, space=space, n_trials=20, sampler="random")
    with opened(browser, write_report(sweeps.study)) as page:
        assert "What matters: x (" in page.inner_text("#explanation")
        assert "kind: [a]" in page.inner_text("#explanation pre")
        low, high, line, *dots = traces(page, "slice")
        assert line["x"][line["y"].index(min(line["y"]))] == pytest.approx(2, abs=0.2)
        assert all(a < b < c for a, b, c in zip(low["y"], line["y"], high["y"], strict=True))
        assert sum(len(each["x"]) for each in dots) == 20
        page.select_option("#slice select >> nth=0", "kind")
        page.wait_for_selector("#slice .errorbar", state="attached")
        a, b = traces(page, "slice")[0]["y"]
        assert b - a == pytest.approx(1, abs=0.3)
