"""Stops a sweep whose trials cannot start over, as they resume from files outside their folder."""

from __future__ import annotations

from collections.abc import Iterator

from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper_workers.protocol.messages import Report


class OutsideState(p.Policy):
    def __init__(self, *, is_command: bool) -> None:
        self._is_command = is_command
        self._first_steps: dict[str, int] = {}
        """By the token of an attempt that starts over: the first step of its trial before."""

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[m.Failed]:
        match news:
            case m.Assigned(token, starts_over=True) if attempt := sweep.attempts.get(token):
                training = sweep.ledgers[attempt.study].trainings.get(news.assignment.number)
                if training and training.steps:
                    self._first_steps[token] = training.steps[0]
            case p.Asked(attempt, Report(step=step)) if attempt.token in self._first_steps:
                first = self._first_steps.pop(attempt.token)
                # A first step may vary a little, as when it is that of the first episode's end.
                if step > first and step >= 2 * first and attempt.trial:
                    yield m.Failed(Doubt(self._explain(attempt.trial.id, step), [attempt.trial.id]))

    def _explain(self, trial: object, step: int) -> str:
        fix = "save with `trial.checkpoint()`, and load `trial.last_checkpoint`"
        if self._is_command:
            fix = "pass the script's flag for that folder in `command`:\n  --output-dir {trial_dir}"
        return (
            f"{trial} was to start over, but went on at step {step} from files outside its folder\n"
            f"They may lack a part of its state, such as its best value. To mend that, {fix}"
        )
