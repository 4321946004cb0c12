"""Which of a command's printed, logged and written numbers is its result, decided in memory."""

import re
from itertools import accumulate

import pytest
import yaml

from sweeper_workers.command.reading.missing_values import MetricNotFound
from sweeper_workers.command.wandb_agent import Entry
from sweeper_workers.protocol.job import Metric
from tests.commands.in_memory import Doubted, Trial


def give_to_wandb(trial, *calls):
    """Each call is the values of a `wandb.log`, or a kind and its values. Returns the results."""
    scores = trial.attempt()
    for call in calls:
        kind, values = ("log", call) if isinstance(call, dict) else call
        position = {"epoch": values["epoch"]} if "epoch" in values else {}
        scores.take_entry(Entry(kind=kind, values=values, run="a", is_own=True, position=position))
    return scores.results()


def offered(doubt):
    lines = re.findall(r"metric: \{.*\}", str(doubt.value))
    return [Metric(**yaml.safe_load(line)["metric"]) for line in lines]


def test_the_advised_line_settles_one_name_for_two_splits(tmp_path):
    trial = Trial(tmp_path, "loss")
    output = "".join(f"[dev] epoch {n} loss: 0.{n}\n[train] epoch {n} loss: {n}\n" for n in (1, 2))
    with pytest.raises(Doubted) as doubt:
        trial.finish(output)
    trial.start_over()
    trial.metrics = offered(doubt)[:1]
    scores = trial.attempt(output)
    assert scores.results() == [0.2]
    assert "loss = 0.2 at step 1, from: [dev] epoch 2 loss: 0.2" in scores.explain()


def test_only_the_first_and_the_last_of_many_readings_are_shown(tmp_path):
    told = Trial(tmp_path, "loss").attempt("".join(f"loss={n}\n" for n in range(40))).explain()
    assert re.findall(r"step (\d+)", told) == [str(n) for n in (*range(15), *range(25, 40))]
    assert "loss=14\n  ... and 10 more ...\n" in told


def test_a_value_from_trial_log_outranks_one_printed_after_a_space(tmp_path):
    trial = Trial(tmp_path, "loss")
    scores = trial.attempt("loss 0.12\n")
    trial.log({"loss": 0.1234})
    assert scores.results() == [0.1234]


def test_a_metric_file_counts_only_if_the_trial_wrote_it(tmp_path):
    (file := tmp_path / "r.json").write_text('{"loss": 1}')
    trial = Trial(tmp_path, "loss", file=str(file))
    scores = trial.attempt("train loss 3\nvalid loss 4\n")
    with pytest.raises(MetricNotFound, match=r"did not write the metric file .*r\.json"):
        scores.results()
    (tmp_path / "new").write_text('{"loss": 1}')
    (tmp_path / "new").replace(file)
    assert scores.results() == [1]


def test_several_metrics_come_from_output_and_files(tmp_path):
    trial = Trial(tmp_path, "test.acc", "time", file="{trial_dir}/r.json")
    trial.metrics[1] = Metric(name="time", pattern=r"Took (\S+) s", reduce="best")
    trial.assignment.directions[1] = "maximize"
    scores = trial.attempt("Took 3 s\nTook 5 s\nTook 4 s\n")
    with pytest.raises(MetricNotFound, match=r"cannot read test\.acc"):
        scores.results()
    (trial.files / "r.json").write_text('{"val": {"acc": 0.5}}')
    with pytest.raises(MetricNotFound, match=r"has no test\.acc; it has val"):
        scores.results()
    (trial.files / "r.json").write_text('{"test": 0.9}')
    with pytest.raises(MetricNotFound, match=r"has no test\.acc"):
        scores.results()
    (trial.files / "r.json").write_text('{"test": {"acc": 0.5}}')
    assert scores.results() == [0.5, 5]


@pytest.mark.parametrize(
    "calls",
    [
        [{"loss": 3, "val_loss": 4}, {"loss": 1, "val_loss": 2}],
        [{"loss": 3}, {"loss": 1}, {"val/loss": 2}],
    ],
)
def test_a_logged_training_value_beside_a_held_out_one_is_a_doubt_that_offers_both(tmp_path, calls):
    trial = Trial(tmp_path, "loss")
    with pytest.raises(Doubted, match="of the training data") as doubt:
        give_to_wandb(trial, *calls)
    for metric, result in zip(offered(doubt), (2, 1), strict=True):
        trial.start_over()
        trial.metrics = [metric]
        assert give_to_wandb(trial, *calls) == [result]


@pytest.mark.parametrize(
    ("name", "other"), [("loss", "train_loss"), ("train/loss", "val/loss"), ("loss", "val_acc")]
)
def test_a_logged_value_with_no_held_out_rival_is_no_doubt(tmp_path, name, other):
    assert give_to_wandb(Trial(tmp_path, name), {name: 1, other: 2}) == [1]


@pytest.mark.parametrize(
    ("logged", "told"), [("acc ", "'acc ', with a stray space"), ("top1", "it logged top1")]
)
def test_a_metric_that_is_never_logged_shows_what_was(tmp_path, logged, told):
    with pytest.raises(MetricNotFound, match=told):
        give_to_wandb(Trial(tmp_path, "acc"), {logged: 1})


END = "the end of a training"


def as_printed(trial, events):
    """Each event is an evaluation's epoch and value, or END."""
    lines = [
        {"train_runtime": "9.1", "train_loss": "7", "epoch": "3"}
        if event == END
        else {"eval_loss": event[1], "eval_runtime": "0.1", "epoch": event[0]}
        for event in events
    ]
    return trial.finish("".join(f"{line}\n" for line in lines))


def as_logged(trial, events):
    calls = [
        ("summary", {"train_runtime": 9.1})
        if event == END
        else {"eval_loss": event[1], "epoch": event[0]}
        for event in events
    ]
    return give_to_wandb(trial, *calls)


TRAINING = [(1, 0.7), (2, 0.4), (3, 0.5), END]


@pytest.mark.parametrize("give", [as_printed, as_logged])
@pytest.mark.parametrize(
    ("events", "result", "warns"),
    [
        pytest.param([*TRAINING, (3, 0.3)], 0.5, True, id="a test set"),
        pytest.param([(1, 0.5), END, (1, 0.3)], 0.5, True, id="a test set after one epoch"),
        pytest.param([*TRAINING, (3, 0.40003)], 0.40003, False, id="the best model"),
        pytest.param([*TRAINING, (3, 0.4), (3, 0.3)], 0.4, True, id="the best model, then a test"),
        pytest.param([(2.5, 0.5), END, (3, 0.3)], 0.3, False, id="the last step"),
        pytest.param([END, (3, 0.3)], 0.3, False, id="only at the end"),
        pytest.param([(1, 0.5), (1, 0.3), END], 0.3, False, id="a rounded epoch"),
        pytest.param([(1, 0.5), END, (1, 0.3), END], 0.3, False, id="a second training"),
    ],
)
def test_the_trainers_test_set_does_not_replace_its_validation(
    tmp_path, give, events, result, warns
):
    trial = Trial(tmp_path, "eval_loss")
    assert give(trial, events) == [result]
    assert not warns or 0.3 not in trial.reports.values()
    assert any("0.3 is left out" in each for each in trial.warnings) == warns


@pytest.mark.parametrize("give", [as_printed, as_logged])
def test_two_values_that_both_come_after_the_training_are_a_doubt(tmp_path, give):
    with pytest.raises(Doubted, match=r"(?s)as 0\.5 and as 0\.3.*metric_key_prefix"):
        give(Trial(tmp_path, "eval_loss"), [END, (3, 0.5), (3, 0.3)])


@pytest.mark.parametrize(("late", "result"), [(0.4, 0.4), (0.3, 0.5)])
def test_the_best_model_may_be_of_an_earlier_attempt(tmp_path, late, result):
    trial = Trial(tmp_path, "eval_loss")
    as_printed(trial, TRAINING[:2])
    assert as_printed(trial, [*TRAINING[2:], (3, late)]) == [result]


def test_a_late_value_counts_once_the_script_prints_it_as_its_own(tmp_path):
    output = (
        "{'eval_loss': 0.5, 'epoch': 1}\n{'train_runtime': 9}\n{'eval_loss': 0.3, 'epoch': 1}\n"
    )
    trial = Trial(tmp_path, "eval_loss")
    assert (trial.finish(output + "final eval_loss: 0.3\n"), trial.warnings) == ([0.3], [])


EPISODES = [*accumulate([46, 12, 12, 16, 15, 33, 11, 20, 58, 14, 25, 19, 41, 13])]


@pytest.mark.parametrize(
    "counts", [EPISODES, [*accumulate(range(100, 200))]], ids=["noise", "drift"]
)
def test_a_budget_refuses_to_count_values_that_come_at_uneven_steps(tmp_path, counts):
    output = "".join(f"global_step={step}, episodic_return=[12.]\n" for step in counts)
    with pytest.raises(Doubted, match="episodic_return, step: global_step"):
        Trial(tmp_path, "episodic_return", may_pause=True).finish(output)


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        (EPISODES, {"step": "global_step"}),
        (EPISODES, {"may_pause": False}),
        ([1, *range(500, 9000, 500), 8730], {}),
        ([step for step in range(1000, 20_000, 1000) for _ in range(4)], {}),
        ([40, 12, *EPISODES], {}),
        ([*range(1, 20), *range(100, 3000, 100)], {}),
    ],
    ids=["its step", "no budget", "odd ends", "several environments", "no counter", "two paces"],
)
def test_values_at_even_or_known_steps_are_no_doubt(tmp_path, counts, options):
    output = "".join(f"global_step={step}, episodic_return=[12.]\n" for step in counts)
    assert Trial(tmp_path, "episodic_return", **{"may_pause": True} | options).finish(output) == [
        12
    ]


def test_uneven_tokens_beside_even_steps_are_no_doubt(tmp_path):
    output = "".join(f"step={n} tokens={count} loss=2\n" for n, count in enumerate(EPISODES))
    assert Trial(tmp_path, "loss", may_pause=True).finish(output) == [2]


def test_a_mean_covers_the_last_tenth_of_the_printed_steps(tmp_path):
    lengths = [10] * 100 + [250] * 8
    pairs = zip(accumulate(lengths), lengths, strict=True)
    output = "".join(f"global_step={step}, reward={length}\n" for step, length in pairs)
    assert Trial(tmp_path, "reward", step="global_step", reduce="mean").finish(output) == [250]
