import io
import math
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from sweeper.config.command import read_metric
from sweeper_workers.command.reading.misreadings import config_line
from sweeper_workers.command.reading.missing_values import describe_output, misspelt_in
from sweeper_workers.command.reading.printed import Lines, MetricReader
from sweeper_workers.protocol.job import Metric


def read(*chunks, name="loss", **options):
    """Returns the reader and its readings."""
    lines, reader = Lines(), MetricReader(Metric(name=name, **options))
    data = [chunk if isinstance(chunk, bytes) else chunk.encode() for chunk in chunks if chunk]
    pieces = [piece for chunk in (*data, b"") for piece in lines.feed(chunk)]
    return reader, [each for piece in pieces for each in reader.read(piece)] + reader.finish()


def readings(*chunks, **options):
    return [(each.step, each.value) for each in read(*chunks, **options)[1]]


def setting(metric):
    return config_line([metric])


def doubt_for(output, name="loss", **options):
    """The first doubt that comes up while the output is read, as it would stop a sweep."""
    reader = MetricReader(Metric(name=name, **options))
    for piece in Lines().feed(output.encode() + b"\n"):
        if reader.read(piece) and (doubt := reader.doubt(setting)):
            return doubt
    reader.finish()
    return reader.doubt(setting) or ""


def pasted(text):
    """The metrics that the lines in a message give when they are pasted into a config."""
    lines = re.findall(r"metric: \{.*\}", text)
    return [read_metric(yaml.safe_load(line)["metric"]).model_dump() for line in lines]


def follow_advice(text, output):
    """The values that each setting in a message reads, which must be with no further doubt."""
    assert not any(doubt_for(output, **metric) for metric in pasted(text))
    return [read(output, **metric)[0].values for metric in pasted(text)]


FORMS = [
    "loss={}",
    "loss = {}",
    "loss: {}",
    "epoch 3 | loss:   {}, acc=0.5",
    "INFO:root:loss={}.",
    "{{'loss': {}, 'epoch': 1.0}}",
    "{{'eval_loss': '7', 'loss': '{}'}}",
    '{{"loss":{}}}',
    "loss=tensor({}, grad_fn=<MeanBackward0>)",
    "{{'loss': np.float64({})}}",
    "\x1b[1mloss\x1b[0m: \x1b[32m{}\x1b[0m",
    "[rank0]:loss={}",
    "step 3: loss {}, time 2",
    "|    loss     | {} |",
    "global_step=512, loss=[{}]",
    "loss=tensor([{}])",
]


@given(st.sampled_from(FORMS), st.floats(), st.sampled_from(["", "e", "g", ".4f", "E", ",.2f"]))
def test_any_number_is_read_in_any_form(form, value, spec):
    written = format(value, spec)
    ((_, read),) = readings(form.format(written))
    assert repr(read) == repr(float(written.replace(",", "")))


@pytest.mark.parametrize(
    "line",
    [
        "val_loss=1",
        "train/loss: 1",
        "val-loss=1",
        "val.loss=1",
        "loss_scale=1",
        "losses: 1",
        "--loss=1",
        "loss: info",
        "loss=mse",
        "loss: 50%|#####     | 1/2 [00:01<00:01]",
        "Using loss function\nof\n1 2 3",
        "assert loss == 1",
    ],
)
def test_only_the_whole_name_with_a_number_counts(line):
    assert readings(line) == []


def test_a_name_is_taken_literally():
    assert readings("top-1 (%): 7\ntop-1 %: 8", name="top-1 (%)") == [(0, 7)]


def test_a_pattern_finds_any_other_form():
    assert readings("Test 0.5\nTest it\nTest nan", pattern=r"Test (\S+)")[0] == (0, 0.5)
    assert math.isnan(readings("Test nan", pattern=r"Test (\S+)")[0][1])


@pytest.mark.parametrize(
    "output",
    [
        "epoch=4 loss=1\nepoch=6 loss=2\n",
        "| epoch | loss |\n| 4 | 1 |\n| 6 | 2 |\n",
        "Epoch 4/10\nloss: 1\nEpoch 6/10\nloss: 2\n",
        "Epoch [4/10], loss: 1\nEpoch [6/10], loss: 2\n",
        "{'loss': '1', 'epoch': '4'}\n{'loss': 2, 'epoch': 6.0}\n",
        "\rEpoch 4: loss=3\rEpoch 4: loss=1\rEpoch 6: loss=3\rEpoch 6: loss=2\n",
    ],
)
def test_the_step_is_another_printed_value(output):
    assert readings(output, step="epoch") == [(4, 1), (6, 2)]


@pytest.mark.parametrize(
    "output",
    [
        "loss=1\r\nloss=2\r\n",
        "\r 0%| loss=9\r50%| loss=5\r99%| loss=1\n\r 0%| loss=7\r99%| loss=2\n",
        "loss=9\rloss=1\r\nloss=2\r",
        "\r[00:01, loss=1]\n\x1b[A\r[00:02, loss=1]\n\x1b[A\r[00:03, loss=2]\n",
    ],
)
def test_the_redraws_of_a_progress_bar_count_once(output):
    assert readings(output) == [(0, 1), (1, 2)]


@pytest.mark.parametrize("leave", [True, False])
@pytest.mark.parametrize("shown_by", ["only", "inner", "outer"])
def test_tqdms_bars_count_once_an_epoch(shown_by, leave):
    stream = io.StringIO()
    outer = tqdm(range(3), file=stream, mininterval=0, disable=shown_by == "only")
    for epoch in outer:
        inner = tqdm([9, 8, epoch], file=stream, mininterval=0, leave=leave)
        for value in inner:
            inner.set_postfix({} if shown_by == "outer" else {"loss": value})
        if shown_by == "outer":
            outer.set_postfix(loss=epoch)
    assert readings(stream.getvalue()) == [(0, 0), (1, 1), (2, 2)]


def test_equal_values_on_lines_of_their_own_all_count():
    assert readings("loss=1\nloss=1\n") == [(0, 1), (1, 1)]
    assert readings("\rbar\r   \rloss=1\n\rbar\r   \r\x1b[Aloss=1\n") == [(0, 1), (1, 1)]


WORDS = st.sampled_from(
    [
        *(b"loss=", b"loss", b"epoch=", b"1", b".5", b" ", b"\r", b"\n", b"\xff", b"\x1b[0m"),
        *(b"val ", b"[1/2]", b"(1)", b"/2 (50%)", b"|", b",", b"'", b"nan", b"Epoch 1: [0:00"),
    ]
)


@given(st.lists(WORDS).map(b"".join), st.sampled_from([None, "epoch"]))
def test_it_does_not_matter_how_the_output_is_cut(output, step):
    single_bytes = (bytes([byte]) for byte in output)
    # As text, because NaN equals nothing.
    assert repr(readings(*single_bytes, step=step)) == repr(readings(output, step=step))


def test_a_line_without_an_end_is_not_kept_whole():
    assert readings(*["x" * 2**16] * 200, " loss=1") == [(0, 1)]


def test_the_names_that_were_printed_can_be_listed():
    told = describe_output("val_loss=1 a=b {'acc': '2'} val_loss=3")
    assert told == "it printed values for val_loss, acc"


@given(st.lists(WORDS, min_size=10, max_size=40).map(b"".join))
def test_any_output_gives_doubts_and_advice_that_can_be_pasted(output):
    reader = read(output)[0]
    pasted(f"{reader.doubt(setting)}\n{reader.misreadings.advice(setting)}")


# These follow the shape of each project's output. The numbers are made up.
TIMM = """
Train: 0 [   0/99 (  1%)]  Loss: 6.90 (6.90)  Time: 1.2s
Test: [   0/39]  Time: 0.5 (0.5)  Loss:  1.0 ( 1.0)  Acc@1:  90.000 ( 90.000)
Test: [  20/39]  Time: 0.1 (0.2)  Loss:  2.0 ( 1.4)  Acc@1:  60.000 ( 75.000)
Test: [  39/39]  Time: 0.1 (0.2)  Loss:  3.0 ( 1.5)  Acc@1:  37.500 ( 72.400)
Train: 1 [   0/99 (  1%)]  Loss: 5.00 (5.00)  Time: 1.2s
Test: [   0/39]  Time: 0.5 (0.5)  Loss:  1.0 ( 1.0)  Acc@1:  95.000 ( 95.000)
Test: [  39/39]  Time: 0.1 (0.2)  Loss:  3.0 ( 1.2)  Acc@1:  50.000 ( 74.000)
"""
MNIST = """
Train Epoch: 1 [0/60000 (0%)]\tLoss: 2.3
Test set: Average loss: 0.0400, Accuracy: 9871/10000 (99%)
Test set: Average loss: 0.0300, Accuracy: 9900/10000 (99%)
"""
IMAGENET = """
Epoch: [0][ 1/11]\tTime  1.0 ( 1.0)\tAcc@1  10.00 ( 10.00)\tAcc@5  20.00 ( 20.00)
Epoch: [0][11/11]\tTime  1.0 ( 1.0)\tAcc@1  90.00 ( 80.00)\tAcc@5  95.00 ( 90.00)
Test: [ 1/20]\tTime  1.0 ( 1.0)\tAcc@1  50.00 ( 50.00)\tAcc@5  70.00 ( 70.00)
Test: [11/20]\tTime  1.0 ( 1.0)\tAcc@1  70.00 ( 60.00)\tAcc@5  90.00 ( 80.00)
 *   Acc@1 61.200 Acc@5 83.000
"""
NANOGPT = """
step 0: train loss 4.2000, val loss 4.2100
iter 0: loss 4.2600, time 20.11ms, mfu -100.00%
step 500: train loss 1.5000, val loss 1.7200
iter 500: loss 1.4000, time 20.11ms, mfu 3.00%
"""
FAIRSEQ = """
2024-05-01 10:00:00 | INFO | train_inner | epoch 001:    100 / 200 loss=9.1, ppl=548.7
2024-05-01 10:00:09 | INFO | valid | epoch 001 | valid on 'valid' subset | loss 7.2 | ppl 147.03
2024-05-01 10:00:10 | INFO | train | epoch 001 | loss 8.8 | ppl 445.7
2024-05-01 10:01:00 | INFO | train_inner | epoch 002:    100 / 200 loss=8.1, ppl=274.4
2024-05-01 10:01:09 | INFO | valid | epoch 002 | valid on 'valid' subset | loss 6.5 | ppl 90.5
2024-05-01 10:01:10 | INFO | train | epoch 002 | loss 7.7 | ppl 207.9
"""
SB3 = """
---------------------------------
| rollout/           |          |
|    ep_len_mean     | 200      |
|    ep_rew_mean     | -1.2e+03 |
| time/              |          |
|    total_timesteps | {}     |
---------------------------------
"""
SB3 = SB3.format(2048) + "Eval num_timesteps=3000, episode_reward=-9.00 +/- 6.00" + SB3.format(4096)
MMENGINE = """
05/01 10:00:00 - mmengine - INFO - Epoch(train)  [5][100/196]  lr: 1.0e-01  loss: 1.2
05/01 10:00:08 - mmengine - INFO - Epoch(val)  [5][20/40]    eta: 0:00:01  time: 0.01
05/01 10:00:09 - mmengine - INFO - Epoch(val) [5][40/40]    accuracy/top1: 71.2  time: 0.01
05/01 10:00:10 - mmengine - INFO - The best checkpoint with 71.2 accuracy/top1 at 5 epoch is saved
05/01 10:01:09 - mmengine - INFO - Epoch(val) [10][40/40]    accuracy/top1: 75.0  time: 0.01
"""
TORCHTITAN = """
[titan] 2025-05-01 10:00:00,123 - root - INFO - step:  8  loss:  3.2  memory: 1.3GiB(1.4%)
[titan] 2025-05-01 10:00:01,123 - root - INFO - step:  9  loss:  3.1  memory: 1.3GiB(1.4%)
[titan] 2025-05-01 10:00:02,123 - root - INFO - validate step: 10  loss:  3.4  memory: 1.3GiB(1.4%)
[titan] 2025-05-01 10:00:03,123 - root - INFO - step: 11  loss:  3.0  memory: 1.3GiB(1.4%)
"""
MEGATRON = """
 iteration  100/ 200 | lm loss: 2.9E+00 | loss scale: 1.0 |
 validation loss at iteration 100 | lm loss value: 2.7E+00 | lm loss PPL: 1.4E+01 |
 validation loss at iteration 200 on validation set | lm loss value: 2.5E+00 |
 validation loss at iteration 200 on test set | lm loss value: 2.6E+00 | lm loss PPL: 1.3E+01 |
"""
YOLO_HEADER = "   Class  Images  Instances  Box(P   R  mAP50  mAP50-95): {}%|##| 1/2 [00:01<00:00]"
ULTRALYTICS = "".join(
    "\n   Epoch  GPU_mem  box_loss  cls_loss  dfl_loss  Instances  Size\n"
    f"\r  {epoch}/2  2.5G  9.9  1.5  1.1  200  640:  50%|# | 1/2 [00:01<00:01]"
    f"\r  {epoch}/2  2.5G  1.{epoch}  1.5  1.1  200  640: 100%|##| 2/2 [00:02<00:00]\n"
    f"\r{YOLO_HEADER.format(50)}\r{YOLO_HEADER.format(100)}\n"
    f"   all  128  929  0.64  0.53  0.6{epoch}  0.4{epoch}\n"
    + "   person  128  254  0.8  0.7  0.99  0.5\n"
    * (epoch == 2)
    for epoch in (1, 2)
)
SKORCH = """
  epoch    train_loss    valid_acc     dur
-------  ------------  -----------  ------
      1        0.6900       0.5000  0.0300
Saved a checkpoint
      2        0.6000       0.7500  0.0200
"""


@pytest.mark.parametrize(
    ("output", "metric", "expected"),
    [
        (TIMM, {"name": "Acc@1"}, [(0, 72.4), (1, 74)]),
        (TIMM.replace("/39", "/45"), {"name": "Acc@1"}, [(0, 72.4), (1, 74)]),
        (MNIST, {"name": "Accuracy"}, [(0, 98.71), (1, 99)]),
        (IMAGENET * 2, {"name": "Acc@1"}, [(0, 61.2), (1, 61.2)]),
        (NANOGPT, {"name": "val loss", "step": "step"}, [(0, 4.21), (500, 1.72)]),
        (SB3, {"name": "ep_rew_mean"}, [(0, -1200), (1, -1200)]),
        (SB3, {"name": "ep_rew_mean", "step": "total_timesteps"}, [(2048, -1200), (4096, -1200)]),
        (SB3, {"name": "episode_reward", "step": "num_timesteps"}, [(3000, -9)]),
        (MMENGINE, {"name": "accuracy/top1", "step": "epoch"}, [(5, 71.2), (10, 75)]),
        (ULTRALYTICS, {"name": "mAP50", "step": "Epoch"}, [(1, 0.61), (2, 0.62)]),
        (ULTRALYTICS, {"name": "mAP50"}, [(0, 0.61), (1, 0.62)]),
        (ULTRALYTICS, {"name": "mAP50-95"}, [(0, 0.41), (1, 0.42)]),
        (ULTRALYTICS, {"name": "box_loss", "step": "epoch"}, [(1, 1.1), (2, 1.2)]),
        (SKORCH, {"name": "valid_acc", "step": "epoch"}, [(1, 0.5), (2, 0.75)]),
    ],
    ids=lambda case: case["name"] if isinstance(case, dict) else "",
)
def test_real_formats_are_read_rightly_and_with_no_doubt(output, metric, expected):
    assert readings(output, **metric) == expected
    assert not doubt_for(output, **metric)


@pytest.mark.parametrize("step", ["epoch", None])
@pytest.mark.parametrize("values", [[0.5, 0.25, 0.167], [0.5, 0.5, 0.25]])
def test_a_bar_that_opens_with_the_last_epochs_value_counts_its_own(values, step):
    stream = io.StringIO()
    bar = tqdm(file=stream, mininterval=0, total=2)
    for epoch, value in enumerate(values):
        bar.reset()
        bar.set_description(f"Epoch {epoch}")
        bar.update(2)
        list(tqdm(range(2), "Validation", file=stream, mininterval=0, leave=False, position=1))
        bar.set_postfix(val_loss=value)
    bar.close()
    assert readings(stream.getvalue(), name="val_loss", step=step) == list(enumerate(values))


@pytest.mark.parametrize(
    ("output", "name", "choices"),
    [
        (FAIRSEQ, "loss", [[7.2, 6.5], [8.8, 7.7]]),
        (NANOGPT, "loss", [[4.2, 1.5], [4.21, 1.72]]),
        (TORCHTITAN, "loss", [[3.2, 3.1, 3], [3.4]]),
        (MEGATRON, "lm loss value", [[2.7, 2.5], [2.6]]),
        ("epoch 1 loss=3\nepoch 2 loss=2\nTest: loss=4\n", "loss", [[3, 2], [4]]),
        ("epoch 1 loss=3\nepoch 2 loss=2\nBest val loss: 4\n", "loss", [[3, 2], [4]]),
        ("epoch 1 loss=3\nnew best loss: 4\nepoch 2 loss=2\n", "loss", [[3, 2], [4]]),
        ("train acc 1.0\nvalid acc 1.0\n", "acc", [[1], [1]]),
        ("loss 1 (train)\nloss 2 (val)\n", "loss", [[1], [2]]),
        ("Training\nloss: 1\nValidation\nloss: 2\n" * 2, "loss", [[1, 1], [2, 2]]),
        ("Train:\n acc: 7\n loss: 1\nTest:\n acc: 8\n loss: 2\n", "loss", [[1], [2]]),
        ("step 1 loss 3\nprobe: step 2 loss 9\nstep 2 loss 2\n", "loss", [[3, 2], [9]]),
        ("top1 acc: 70\ntop5 acc: 90\n", "acc", [[70], [90]]),
        ("fold 0 acc: 70\nfold 1 acc: 90\n", "acc", [[70], [90]]),
        ("loss 1 loss 2\nloss 3 loss 4\n", "loss", [[1, 3], [2, 4]]),
        (TIMM, "Loss", [[1, 1.4, 1.5, 1, 1.2], [6.9, 5]]),
        ("[G] loss=1\n[D] loss=2\n[G] loss=3\n", "loss", [[1, 3], [2]]),
        ("loss: 1\naux loss: 2\nloss: 3\n", "loss", [[1, 3], [2]]),
        ('{"acc": 1, "split": "train"}\n{"acc": 2, "split": "val"}\n', "acc", [[1], [2]]),
        ("split loss acc\ntrain 1 2\nval 3 4\n", "acc", [[2], [4]]),
        ("acc: 0.9 (0.01)\nacc: 0.8 (0.02)\n", "acc", [[0.9, 0.8], [0.01, 0.02]]),
        ("Epoch [1/9] acc: 1 (1)\nEpoch [2/9] acc: 0 (1)\n", "acc", [[1, 0], [1, 1]]),
        ("correct: 45/50\n", "correct", [[45], [50]]),
        ("loss: 0.5 -> 0.4\n", "loss", [[0.5], [0.4]]),
        ("loss=1,5\n", "loss", [[1.5], [1], [5]]),
        ("loss=[0.5, 0.25]\n", "loss", [[0.5], [0.25]]),
        ("size=7B\n", "size", [[7]]),
        ("time=900ms\ntime=1.2s\n", "time", []),
    ],
    ids=lambda case: case[:20] if isinstance(case, str) else "",
)
def test_what_is_ambiguous_is_a_doubt_with_settings_that_settle_it(output, name, choices):
    assert (doubt := doubt_for(output, name))
    assert follow_advice(doubt, output) == choices


def test_the_advised_line_for_a_wandb_file_keeps_its_goal_and_reduce():
    line = config_line([Metric(name="val acc")], goal="maximize")
    assert line == "metric: {name: val acc, reduce: last, goal: maximize}"


def test_two_splits_are_a_doubt_as_soon_as_both_are_printed():
    reader = MetricReader(Metric(name="loss"))
    reader.read("train loss 1\n")
    assert not reader.doubt(setting)
    reader.read("valid loss 2\n")
    assert reader.doubt(setting)


def test_a_pattern_that_reads_two_splits_is_a_doubt():
    doubt = doubt_for(FAIRSEQ, pattern=r"loss (\S+)")
    assert follow_advice(doubt, FAIRSEQ) == [[7.2, 6.5], [8.8, 7.7]]


def test_batches_and_epochs_are_a_doubt_only_if_the_best_of_them_is_the_result():
    output = "step 1 loss 3\nstep 2 loss 1\nepoch 1 avg loss 2\nstep 3 loss 4\nepoch 2 avg loss 5\n"
    assert not doubt_for(output)
    assert follow_advice(doubt_for(output, reduce="best"), output) == [[3, 1, 4], [2, 5]]


def test_a_step_that_is_never_printed_is_a_doubt_that_offers_the_printed_ones():
    doubt = doubt_for("iter 3 loss=2\niter 6 loss=1\n", step="epoch", reduce="best")
    assert [(m["step"], m["reduce"]) for m in pasted(doubt)] == [("iter", "best"), (None, "best")]


def test_a_resumed_script_may_print_a_best_value_of_its_earlier_attempt():
    reader = MetricReader(Metric(name="loss"), is_resumed=True)
    reader.read("epoch 9 loss=3\n")
    reader.read("best loss=1\n")
    reader.finish()
    assert (reader.values, reader.doubt(setting)) == ([3], None)


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1) | st.just("null"))
def test_the_advised_line_is_yaml_for_any_name(name):
    metrics = [Metric(name=name, file="{trial_dir}/r.json"), Metric(name="b", reduce="best")]
    assert list(map(read_metric, yaml.safe_load(config_line(metrics))["metric"])) == metrics


@pytest.mark.parametrize(
    ("written", "value"),
    [("1.2k", 1200), ("3M", 3e6), ("1:23", 83), ("1:00:00.5", 3600.5), ("\u22120.5", -0.5)],
)
def test_factors_and_durations_are_read_whole(written, value):
    assert (
        readings(f"loss={written}") == readings(f"= {written}", pattern=r"= (\S+)") == [(0, value)]
    )


@pytest.mark.parametrize("reduce", ["last", "best"])
@pytest.mark.parametrize(
    ("output", "values"),
    [
        ("9/9 [====] - ETA: 3s - loss: 0.9\r9/9 [====] - 1s - loss: 0.5 - val_acc: 0.7\n", [0.5]),
        (
            "Mon Apr 30 - INFO - Epoch(train) [1][50/99] lr: 1e-3 memory: 9 loss: 0.5\n"
            "Tue May 01 - INFO - Epoch(train) [2][50/99] lr: 1e-3 loss: 0.4 top1: 3\n",
            [0.5, 0.4],
        ),
        ("Eval: 5%|# | 1/20 [00:01<00:19]{'loss': 2.0}\n{'loss': 1.0}\n", [2, 1]),
        (
            "epoch 1 loss=0.512\nnew best loss 0.51, saving\nepoch 2 loss=0.6 (best: 0.5)",
            [0.512, 0.6],
        ),
        ("loss: 0.5 ± 0.1, acc: 95%\nloss: 0.4 ± 0.1, acc: 96%\n", [0.5, 0.4]),
        ("loss: 0.5 (50%)\n", [0.5]),
        ("    loss      0.90      100\n", [0.9]),
        ("epoch 1 loss 0.51\nTraining finished. Final loss: 0.51234\n", [0.51234]),
        ("epoch 1 loss 3\nepoch 2 loss 2\nTraining complete, final loss: 1\n", [3, 2, 1]),
        ("epoch 1 val loss 1\nepoch 2 val loss 2\nBest val loss: 1 at epoch 1\n", [1, 2]),
        ("epoch 1 loss 1, best loss inf\nepoch 2 loss 2, best loss 1\n", [1, 2]),
        ("Namespace(lr=0.1, loss=0.0)\nloss 3\n", [3]),
        ("weights: loss=0.0\nepoch 1 loss 3\nepoch 2 loss 2\n", [3, 2]),
        ("[warmup] epoch 1 loss 3\n[decay] epoch 2 loss 2\n[decay] epoch 3 loss 1\n", [3, 2, 1]),
        ("new best loss 2\nloss 3\nsaving checkpoint, loss 1\n", [2, 3, 1]),
        ("Best loss: 2\nBest loss: 1\n", [2, 1]),
        ("Best loss: 2\n", [2]),
        ("fold 0 loss 1\nfold 1 loss 3\nmean loss 2\n", [2]),
        ("Training...\nloss 3\nloss 2\nValidating...\nacc 1\nloss 1\n", [3, 2, 1]),
        ("Validating...\nloss 3\nValidating...\nloss 2\n", [3, 2]),
    ],
    ids=lambda case: case[:30] if isinstance(case, str) else "",
)
def test_one_series_is_read_rightly_however_its_lines_vary(output, values, reduce):
    assert read(output, reduce=reduce)[0].values == values
    assert not doubt_for(output, reduce=reduce)


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(st.integers(1, 12).map(lambda n: n / 4), min_size=1, max_size=8),
    st.sampled_from(["", "Config: {'val_loss': 9}\n", "initial val_loss: 9\n"]),
    st.sampled_from(
        [
            "* new best | {line}",
            "[best] {line}",
            "{line} (saving checkpoint)",
            "{line}\nNew best val_loss: {value}",
            "New best val_loss: {value}\n{line}",
            "Wrote a snapshot (val_loss {value})\n{line}",
            "{line}\nWrote a snapshot of epoch {epoch} (val_loss {value})",
        ]
    ),
    st.sampled_from(
        ["{line}", "{line}\nbest val_loss: {best}", "{line}\nstill at val_loss {best}"]
    ),
    st.sampled_from(["", "Final val_loss: {value}", "Best epoch 1, val_loss={best}"]),
    st.sampled_from(["last", "best"]),
)
def test_remarks_and_summaries_never_change_a_series(values, first, better, worse, last, reduce):
    output, best = first, math.inf
    for epoch, value in enumerate(values, 1):
        form, best = better if value < best else worse, min(best, value)
        line = f"epoch {epoch} | train_loss 7 | val_loss {value}"
        output += form.format(line=line, value=value, best=best, epoch=epoch) + "\n"
    output += last.format(value=values[-1], best=best)
    assert read(output, name="val_loss", reduce=reduce)[0].values == values
    assert not doubt_for(output, "val_loss", reduce=reduce)


@pytest.mark.parametrize(
    ("output", "values"),
    [
        ("loss on the test set was 0.25.\nloss on the test set was 0.125.\n", [0.25, 0.125]),
        ("Using the loss below\nloss (mean of 'all') -> 3e-2, done\n", [0.03]),
        ("got 0.5 loss\n", [0.5]),
        ("wall time    loss    top acc\n1.5          0.25    0.75\n", [0.25]),
    ],
)
def test_a_name_without_a_readable_value_gets_a_pattern_that_works(output, values):
    reader, found = read(output)
    assert not found
    assert follow_advice(reader.misreadings.advice(setting), output) == [values]


TRAINER = """
prediction_loss_only=False,
{'loss': '1.134', 'grad_norm': '1.404', 'learning_rate': '0.04606', 'epoch': '0.625'}
{'eval_loss': '1.326', 'eval_accuracy': '0.268', 'eval_runtime': '0.9859', 'epoch': '1'}
{'loss': '1.225', 'grad_norm': '1.66', 'learning_rate': '0.03425', 'epoch': '1.25'}
{'train_runtime': '31.03', 'train_loss': '1.155', 'epoch': '3'}
"""


@pytest.mark.parametrize(
    ("output", "name", "choices"),
    [
        (MNIST, "Loss", [[0.04, 0.03], [2.3]]),
        (TRAINER, "loss", [[1.326], [1.134, 1.225]]),
        ("Epoch 0: 100%|##| 2/2 [00:01<00:00, loss=0.5, val_loss=0.7]\n", "loss", [[0.7], [0.5]]),
        ("9/9 - 1s - acc: 0.5 - val_acc: 0.7\n", "acc", [[0.7], [0.5]]),
        ("loss 1\nLoss/test 2\n", "loss", [[2], [1]]),
        ("Loss: 1\nValidation:\n  loss: 2\n", "Loss", [[2], [1]]),
        ("epoch loss val_loss\n1 0.5 0.7\n2 0.4 0.6\n", "loss", [[0.7, 0.6], [0.5, 0.4]]),
    ],
    ids=lambda case: case[:20] if isinstance(case, str) else "",
)
def test_a_training_value_beside_a_held_out_one_is_a_doubt_that_offers_both(output, name, choices):
    assert "of the training data" in (doubt := doubt_for(output, name))
    assert follow_advice(doubt, output) == choices


@pytest.mark.parametrize(
    ("output", "name"),
    [
        (MNIST, "loss"),
        (TRAINER, "train_loss"),
        (TRAINER + "test_loss = 2", "eval_loss"),
        ("valid loss 1\ntest_loss 2\n", "loss"),
        ("Namespace(val_loss=0.0)\nloss 1 train_loss 2 val_loss_scale 3\n", "loss"),
    ],
)
def test_a_value_that_is_held_out_or_was_named_as_training_is_no_doubt(output, name):
    assert readings(output, name=name) and not doubt_for(output, name)


def test_a_test_score_beside_a_validation_value_is_a_doubt_that_offers_both():
    output = "Epoch: 1 loss_train: 1.6 loss_val: 1.5\nTest set results: loss= 1.4 accuracy= 0.6\n"
    assert "of the test data" in (doubt := doubt_for(output))
    assert follow_advice(doubt, output) == [[1.5], [1.4]]


def test_a_table_with_blank_cells_gives_every_row():
    rows = [(1, 0.9, "+"), (2, 0.5, "+"), (3, 0.6, "")]
    output = "  epoch    valid_loss    cp     dur\n-------  ------------  ----  ------\n"
    output += "".join(f"{n:7d}{loss:14.4f}{mark:>6}  0.1234\n" for n, loss, mark in rows)
    assert readings(output, name="valid_loss", step="epoch") == [(1, 0.9), (2, 0.5), (3, 0.6)]


def test_two_bars_that_differ_only_in_their_lengths_are_a_doubt_that_offers_both():
    bar = " [====>] Loss: 0.5 | Acc: {0}% ({0}0/{1}) {2}/{2} \n".format
    output = "".join(bar(90 + n, 1000, 8) + bar(70 + n, 100, 2) for n in range(3))
    assert follow_advice(doubt_for(output, "Acc"), output) == [[90, 91, 92], [70, 71, 72]]


def test_a_pattern_that_reads_two_loops_is_a_doubt_but_batches_and_their_epoch_are_not():
    loops = "Epoch: [1] [ 0/25] loss: 2\nEpoch: [1] [9/25] loss: 1\nTest: [ 0/15] loss: 3\n" * 2
    assert "several kinds" in doubt_for(loops, pattern=r"loss: (\S+)")
    batches = "Epoch [{0}/9] [5/10] loss: {0}.5\nEpoch [{0}/9] loss: {0}.25\n".format
    assert not doubt_for("".join(map(batches, range(1, 4))))


def test_the_bars_that_a_line_is_printed_after_do_not_split_its_series():
    line = "100%|##| {0}/{0} [00:01<00:00, 9it/s]epoch {1}: loss=0.{1}\n".format
    assert not doubt_for("".join(line(total, n) for n, total in enumerate([19, 360] * 3, 1)))


def test_a_pattern_passes_over_a_remark_on_the_best_value_unless_it_asks_for_that():
    output = "val Acc: 0.9\nval Acc: 0.8\nBest val Acc: 0.9\n"
    assert read(output, name="Acc", pattern=r"val Acc: (\S+)")[0].values == [0.9, 0.8]
    assert read(output, name="Acc", pattern=r"Best val Acc: (\S+)")[0].values == [0.9]


def test_values_under_headings_for_several_cutoffs_are_a_doubt_that_offers_each():
    block = "Hits@{0}\nRun: 01, Epoch: 0{1}, Valid: {0}.{1}0%\n".format
    output = "".join(block(cutoff, epoch) for epoch in (1, 2, 3) for cutoff in (10, 50))
    assert follow_advice(doubt_for(output, "Valid"), output) == [
        [10.1, 10.2, 10.3],
        [50.1, 50.2, 50.3],
    ]


def test_several_runs_in_one_process_are_a_doubt():
    line = "Run: 0{0}, Epoch: 0{1}, Valid: 8{0}.{1}0%\n".format
    output = "".join(line(run, epoch) for run in (1, 2) for epoch in (1, 2, 3))
    assert follow_advice(doubt_for(output, "Valid"), output)[1] == [82.1, 82.2, 82.3]


def test_the_closing_validation_of_ultralytics_is_the_result_or_else_both_are_offered():
    def ending(value):
        row = f"     all  128  929  0.6  0.5  {value}  0.4\n"
        return f"\nValidating runs/train/best.pt...\n{YOLO_HEADER.format(100)}\n{row}"

    assert read(ULTRALYTICS + ending(0.61), name="mAP50")[0].values == [0.61, 0.62, 0.61]
    doubt = doubt_for(output := ULTRALYTICS + ending(0.75), "mAP50")
    assert follow_advice(doubt, output.replace("runs/", "out/")) == [[0.61, 0.62], [0.75]]


def test_the_number_that_ends_a_sentence_is_offered_and_not_a_constant_in_it():
    reader, _ = read(output := "Accuracy on the 10000 test images: 54 %\n", name="Accuracy")
    assert follow_advice(reader.misreadings.advice(setting), output)[0] == [54]


OVERFITS = "".join(f"epoch {n}: val_loss={v}\n" for n, v in enumerate([0.9, 0.45, 0.5, 0.6]))
TRAINED = (
    "".join(f"{{'val_loss': '{v}', 'epoch': '{n}'}}\n" for n, v in enumerate([0.9, 0.45, 0.6], 1))
    + "{'train_runtime': '13.89', 'epoch': '3'}\n"
)


@pytest.mark.parametrize("step", [None, "epoch"])
@pytest.mark.parametrize(
    ("output", "result"),
    [
        (TRAINED + "12/31/2026 20:03:34 - INFO - __main__ -    val_loss: 0.45\n", 0.45),
        (TRAINED + "***** eval metrics *****\n  epoch = 3.0\n  val_loss = 0.45\n", 0.45),
        (TRAINED + "{'val_loss': 0.45001, 'epoch': 3.0}\n", 0.45001),
        (OVERFITS + "Final val_loss: 0.45\n", 0.45),
        (OVERFITS + "val_loss 0.45\n", 0.45),
        (OVERFITS + "best val_loss: 0.45\n", 0.6),
        (OVERFITS + "no improvement over val_loss 0.45\n", 0.6),
        (OVERFITS + "Final val_loss: 0.45\nepoch 4: val_loss=0.7\n", 0.7),
    ],
    ids=lambda case: str(case)[-25:],
)
def test_a_closing_value_is_the_result_even_if_an_earlier_epoch_had_it(output, step, result):
    """Scripts load their best model again, and evaluate it."""
    reader, found = read(output, name="val_loss", step=step)
    assert reader.values[-1] == found[-1].value == result
    assert not doubt_for(output, "val_loss", step=step)


def test_a_study_may_tune_both_the_training_value_and_the_held_out_one():
    reader = MetricReader(Metric(name="loss"), tuned=["loss", "val_loss"])
    assert reader.read("loss=1 val_loss=2\n") and not reader.doubt(setting)


def test_a_reading_has_the_other_numbers_of_its_line_but_for_times_and_sizes():
    line = (
        "INFO 2025-05-01 10:00:00 epoch 3 kl 0.25 loss: 2 val/acc=0.5 in 1.25s, at 9.5 it/s, x 3 GB"
    )
    assert read(line)[1][0].beside == {"epoch": 3, "kl": 0.25, "val/acc": 0.5}


@pytest.mark.parametrize(
    ("output", "name", "meant"),
    [
        (MNIST, "accuracy", "Accuracy"),
        (MNIST, "acuracy", "Accuracy"),
        (TRAINER, "val_acc", "eval_accuracy"),
        (NANOGPT, "val_loss", "val loss"),
        ("| rollout/       |    |\n|    ep_rew_mean | 22 |", "rollout/ep_rew_mean", "ep_rew_mean"),
        ("loss_train: 1 loss_val: 2", "val_loss", "loss_val"),
        ("Train Epoch: 1 Loss: 9", "loss", None),
        ("loss=9 train_loss=9", "val_loss", None),
        ("val_acc_top5=9", "val_acc_top1", None),
    ],
    ids=lambda case: str(case)[-12:],
)
def test_only_another_spelling_of_a_missing_metric_is_offered(output, name, meant):
    assert misspelt_in(output, name) == meant
