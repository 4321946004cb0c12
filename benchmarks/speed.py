"""What a fresh process costs, beside its peers. docs/speed.md has the method and the figures.

usage: python benchmarks/speed.py [PART]...
parts: bare tiny ray slurm trainer first report draw long busy help ui
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROUNDS = 5
MOST_OVER_BARE_LOOP = 1.3
PRUNERS = [
    *({"name": name} for name in ("median", "percentile", "asha", "hyperband")),
    {"name": "threshold", "upper": 10},
]


def measure(call, *, under=None):
    """Evaluates `call` in a new interpreter, in an empty folder, with an empty cache.

    `under` names the script of .ci that gives it a cluster, or a network of its own.
    """
    code = (
        f"import sys; sys.path.append({str(HERE)!r}); import json, contenders, live_page, probes\n"
        f"if __name__ == '__main__': json.dump({call}, open('result.json', 'w'))"
    )
    prefix = [str(HERE.parent / ".ci" / under)] if under else []
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"XDG_CACHE_HOME": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
        command = [*prefix, sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{call} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def per_trial(contender, count, warm_up, arguments="", **options):
    ends = measure(f"contenders.{contender}({warm_up + count}, {arguments})", **options)
    return (ends[-1] - ends[warm_up - 1]) / count


def show(name, figure, target="", met=None):
    verdict = "" if met is None else f"target {target}: {'met' if met else 'MISSED'}"
    print(f"{name:<48}{figure:>12}  {verdict}".rstrip(), flush=True)


def at_most(name, ratio, limit):
    show(name, f"{ratio:.2f} x", f"at most {limit}", ratio <= limit)


def at_least(name, ratio, limit):
    show(name, f"{ratio:.0f} x", f"at least {limit}", ratio >= limit)


def bare():
    """The first comparison of `tiny` alone, with the figures of each round."""
    ratios = []
    for _ in range(ROUNDS):
        ours, loop = per_trial("sweeper", 200, 5), per_trial("bare_fork", 200, 5)
        show("Sweeper, and the bare loop", f"{ours * 1e3:.0f}, {loop * 1e3:.0f} ms")
        ratios.append(ours / loop)
    at_most("Sweeper / bare loop", statistics.median(ratios), MOST_OVER_BARE_LOOP)


def tiny(with_ray):
    quick = {
        "Sweeper": ("sweeper", 200, 5),
        "Sweeper, with TPE and the median pruner": (
            "sweeper",
            200,
            5,
            "sampler='tpe', pruner='median'",
        ),
        "bare loop of fork, train and wait": ("bare_fork", 200, 5),
        "the bare loop, with Sweeper's huge pages": ("bare_fork", 200, 5, "huge=True"),
        "plain Optuna, no isolation": ("plain_optuna", 200, 5),
    }
    # Taking turns spreads the machine's changing load over all of them.
    rounds = [{name: per_trial(*how) for name, how in quick.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in quick}
    times["Sweeper, spawn"] = per_trial("sweeper", 6, 2, "start_method='spawn'")
    times["Optuna, a spawned process for each trial"] = per_trial("optuna_with_spawn", 6, 2)
    if with_ray:
        times["Ray Tune, fresh actors"] = per_trial("ray_tune", 6, 2, "False", under="loopback")
        times["Ray Tune, reused actors"] = per_trial("ray_tune", 60, 5, "True", under="loopback")
        on_ray = [per_trial("sweeper_on_ray", 200, 5, under="loopback") for _ in range(3)]
        times["Sweeper on Ray"] = statistics.median(on_ray)
    for name, seconds in times.items():
        show(name, f"{seconds * 1000:.1f} ms")
    ours = times["Sweeper"]
    at_most(
        "Sweeper / bare loop",
        ours / times["bare loop of fork, train and wait"],
        MOST_OVER_BARE_LOOP,
    )
    spawned = times["Optuna, a spawned process for each trial"]
    at_least("Optuna with spawn / Sweeper", spawned / ours, 75)
    if with_ray:
        fresh, on_cluster = times["Ray Tune, fresh actors"], times["Sweeper on Ray"]
        at_least("Ray Tune with fresh actors / Sweeper", fresh / ours, 75)
        at_most("Sweeper on Ray / Sweeper", on_cluster / ours, 2)
        at_least("Ray Tune with fresh actors / Sweeper on Ray", fresh / on_cluster, 40)


def slurm():
    rounds = [
        (per_trial("sweeper", 200, 5), per_trial("sweeper_on_slurm", 200, 5, under="slurm"))
        for _ in range(3)
    ]
    for local, on_slurm in rounds:
        show(
            "Sweeper here, and in a running Slurm job",
            f"{local * 1e3:.0f}, {on_slurm * 1e3:.0f} ms",
        )
    at_most("Sweeper on Slurm / Sweeper", statistics.median(b / a for a, b in rounds), 2)


def trainer():
    forked = per_trial("sweeper", 40, 6, "'trainer_objective'")
    spawned = per_trial("sweeper", 3, 1, "'trainer_objective', start_method='spawn'")
    show("transformers Trainer", f"{forked * 1000:.0f} ms")
    show("transformers Trainer, spawn", f"{spawned * 1000:.0f} ms")
    at_least("spawn / fork", spawned / forked, 25)


def first():
    times = measure("probes.first_result()")
    for name, seconds in times.items():
        show(f"first result: {name}", f"{seconds:.2f} s")
    (_, plain), *ours, (peer, isolated) = times.items()
    for name, seconds in ours:
        at_most(f"{name} / plain", seconds / plain, 1.3)
    show(f"{peer} / plain", f"{isolated / plain:.2f} x")


def report():
    seconds = measure("probes.report_and_prune()")
    show("report and should_prune, median", f"{seconds * 1000:.2f} ms", "under 1", seconds < 1e-3)
    seconds = measure("probes.report_and_prune(storage='sqlite:///study.db')")
    show("the same on SQLite", f"{seconds * 1000:.2f} ms", "under 3", seconds < 3e-3)
    seconds = measure("probes.bystander()")
    slowest = f"{seconds * 1000:.0f} ms"
    show("slowest beside a 5 s callback and a 5 s draw", slowest, "under 100", seconds < 0.1)
    for pruner in PRUNERS:
        early, late = measure(f"probes.long_curve({pruner!r})")
        at_most(f"step 20,000 / step 200, {pruner['name']}", late / early, 1.5)


def draw():
    times = measure("probes.budgeted_draws()")
    show("a budgeted draw after 1,000 trials, median", f"{statistics.median(times) * 1000:.0f} ms")
    show("the slowest of 20", f"{max(times) * 1000:.0f} ms", "under 300", max(times) < 0.3)


def long():
    run = measure("probes.long_run()")
    show("empty trials 11 to 1,010 of 10,000", f"{run['first'] * 1000:.1f} ms")
    show("the last 1,000", f"{run['last'] * 1000:.1f} ms")
    at_most("last / first", run["last"] / run["first"], 1.3)
    for number, (memory, descriptors) in run["samples"].items():
        show(f"coordinator at trial {number}: {descriptors} descriptors", f"{memory / 1e6:.0f} MB")
    show("coordinator's peak", f"{run['peak'] / 1e6:.0f} MB", "under 300", run["peak"] < 300e6)


def busy():
    share, idle = measure("probes.busy_share()"), measure("probes.idle_share()")
    show("32 slots of 1 s trials, busy", f"{share:.1%}", "at least 95%", share >= 0.95)
    show("idle coordinator, of a core", f"{idle:.2%}", "under 1%", idle < 0.01)


def help_():
    seconds = measure("probes.help_time()")
    show("sweep --help", f"{seconds:.2f} s", "under 0.3", seconds < 0.3)


def ui():
    delays = measure("live_page.report_delays()")
    show("a new report on the page, median of 20", f"{statistics.median(delays):.2f} s")
    show("the slowest of them", f"{max(delays):.2f} s", "under 2", max(delays) < 2)
    for name, seconds in measure("live_page.opening_times()").items():
        show(f"10,000 trials open, {name}", f"{seconds:.2f} s", "under 3", seconds < 3)


def main(asked):
    parts = {
        "slurm": slurm,
        "trainer": trainer,
        "first": first,
        "report": report,
        "draw": draw,
        "long": long,
        "busy": busy,
        "help": help_,
        "ui": ui,
    }
    asked = asked or ["tiny", "ray", *parts]
    if set(asked) - {"bare", "tiny", "ray", *parts}:
        sys.exit(__doc__)
    if "bare" in asked:
        bare()
    if "tiny" in asked or "ray" in asked:
        tiny(with_ray="ray" in asked)
    for name in filter(parts.__contains__, asked):
        parts[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
