"""Runs trials on this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from sweeper.errors import ConfigError
from sweeper.launchers.base import Errand, Lost, Needs, News, Remark, Seat
from sweeper.launchers.nursery import Nursery
from sweeper.resources.gpus import find_gpus
from sweeper.resources.placement import place, plan_jobs
from sweeper_workers.job import Job
from sweeper_workers.orders import Ended, Imports, Retire, Stale, Start, Started, Stop, Usage
from sweeper_workers.system import processes, signals
from sweeper_workers.wire import Channel, wait_readable

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_FALSE_STARTS = 3
_TIME_TO_RETIRE = 10.0


@dataclass
class _Booking:
    order: Start
    seat: Seat
    pids: tuple[int, ...] = ()
    """Of its ranks, once it has started."""
    false_starts: int = 0


@dataclass(eq=False)
class _Keeper:
    channel: Channel
    generation: int
    booking: _Booking | None = None


class LocalLauncher:
    host: str | None = None

    def __init__(
        self, needs: Needs, cores: int | None = None, environ: Mapping[str, str] = os.environ
    ) -> None:
        self._environ = environ
        self._needs = needs
        self._cores = cores or processes.usable_cores()
        self._gpus = find_gpus(needs.gpus, self._environ)
        plan = plan_jobs(
            needs.jobs, self._gpus, needs.gpus_per_trial, cores=self._cores, ranks=needs.ranks
        )
        self.jobs = plan.jobs
        self._news: list[News] = [Remark(notice, warning=False) for notice in plan.notices]
        self._keepers: list[_Keeper] = []
        self._is_open = False

    def open(self, job: Job, errand: Errand) -> None:
        environment = self._environment(job)
        self._nursery = Nursery(job, errand, self._needs.preload, environment, self._news.append)
        self._is_open = True

    def has_room(self) -> bool:
        # More trials than cores, all importing at once, would be slower than waiting to learn.
        limit = min(self.jobs, self._cores) if self._nursery.expects_lesson else self.jobs
        return len(self._bookings()) < limit

    def start(self, order: Start, seat: Seat | None = None) -> Seat:
        """On a cluster, Ray has chosen the `seat`."""
        seat = seat or self._seat()
        if seat.gpus:
            share = self._needs.gpus_per_trial
            env = order.env | {"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)}
            order = order.model_copy(update={"env": env, "gpu_share": share if share < 1 else None})
        self._hand_over(_Booking(order, seat))
        return seat

    def stop(self, order: Stop) -> None:
        for keeper in self._keepers:
            if (booking := keeper.booking) and booking.order.token == order.token:
                keeper.channel.send(order)
                if not booking.pids:
                    # Its keeper may be waiting for the template to finish a long import.
                    self._news.append(Ended(token=order.token, stop="order"))
                    self._retire(keeper)
                return

    def descriptors(self) -> Iterable[int]:
        return [*self._nursery.descriptors(), *(k.channel.fileno() for k in self._keepers)]

    def take(self, readable: Container[int]) -> list[News]:
        stirring = [keeper for keeper in self._keepers if keeper.channel.fileno() in readable]
        if any(descriptor in readable for descriptor in self._nursery.descriptors()):
            self._nursery.listen()
        for keeper in stirring:
            self._listen(keeper)
        news = self._news.copy()
        self._news.clear()
        return news

    def close(self) -> None:
        for keeper in self._keepers:
            keeper.channel.send(Retire())
        for keeper in self._keepers:
            # Its channel closes when its whole tree is gone.
            while keeper.booking and not keeper.channel.closed:
                if not wait_readable([keeper.channel.fileno()], _TIME_TO_RETIRE):
                    break
                keeper.channel.take()
            keeper.channel.close()
        self._keepers.clear()
        if self._is_open:
            self._is_open = False
            self._nursery.close()

    def _environment(self, job: Job) -> dict[str, str]:
        environment = {"PYTHONFAULTHANDLER": "1", **self._environ, **job.env}
        if "RANK" not in job.env:
            environment.pop("RANK", None)  # Only rank 0 of a trial is heard.
        if self._needs.gpus == "none":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        share = max(1, self._cores // (self.jobs * job.ranks))
        if share < processes.usable_cores() and environment.keys().isdisjoint(_THREAD_COUNTS):
            environment["OMP_NUM_THREADS"] = str(share)
        return environment

    def _bookings(self) -> list[_Booking]:
        return [keeper.booking for keeper in self._keepers if keeper.booking]

    def _seat(self) -> Seat:
        per_trial = self._needs.gpus_per_trial
        if len(self._gpus) > self.jobs * per_trial:  # There is a choice: see which are busy now.
            with contextlib.suppress(ConfigError):  # If one has gone, its trial will say so.
                now = {gpu.id: gpu for gpu in find_gpus(self._needs.gpus, self._environ)}
                self._gpus = tuple(now.get(gpu.id, gpu) for gpu in self._gpus)
        gpus = place(self._gpus, [booking.seat.gpus for booking in self._bookings()], per_trial)
        assert gpus is not None, "there are no more jobs than the GPUs hold"
        return Seat.on(gpus, per_trial)

    def _hand_over(self, booking: _Booking) -> None:
        for keeper in [keeper for keeper in self._keepers if not keeper.booking]:
            if keeper.generation == self._nursery.generation:
                break
            self._retire(keeper)
        else:
            keeper = _Keeper(self._nursery.new_keeper(), self._nursery.generation)
            self._keepers.append(keeper)
        keeper.booking = booking
        keeper.channel.send(booking.order)

    def _retire(self, keeper: _Keeper) -> None:
        keeper.channel.send(Retire())
        keeper.channel.close()
        self._keepers.remove(keeper)

    def _listen(self, keeper: _Keeper) -> None:
        if keeper not in self._keepers:
            return
        for message in keeper.channel.take():
            match message:
                case Started() if keeper.booking:
                    keeper.booking.pids = message.pids
                    self._nursery.note_success()
                case Imports():
                    self._nursery.learn(message)
                case Stale():
                    self._nursery.unlearn(message, keeper.generation)
                case Usage():
                    self._news.append(message)
                case Ended():
                    keeper.booking = None
                    self._news.append(message)
        if keeper.channel.closed:
            self._replace(keeper)

    def _replace(self, keeper: _Keeper) -> None:
        self._retire(keeper)
        if not (booking := keeper.booking):
            return
        if booking.pids:
            for pid in booking.pids:  # The template has seen to this, unless it died as well.
                processes.signal_group(pid, signals.KILL)
            self._news.append(Lost(booking.order.token, "its keeper process died"))
            return
        self._nursery.listen()
        booking.false_starts += keeper.generation == self._nursery.generation
        if booking.false_starts > _MAX_FALSE_STARTS:
            raise ConfigError(f"no trial process can be started\n{self._nursery.output()}".strip())
        self._hand_over(booking)
