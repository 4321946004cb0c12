"""What the launchers for Ray and Slurm share: their messages, and the bookkeeping of slots.

Either one puts an agent (agent.py) on each node or in each job. The launcher sends the agent
orders and gets its events back. Trials talk to the coordinator directly, as on one machine.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

import zmq

from sweeper.launchers.base import (
    Crowded,
    GpuAllocation,
    LaunchContext,
    LauncherEvent,
    LauncherNotice,
    Lost,
    ResourceRequest,
)
from sweeper_workers.protocol.job import Endpoint, Job
from sweeper_workers.protocol.orders import (
    AttemptOrder,
    Ended,
    NotFrozen,
    NowFrozen,
    Start,
    Stop,
    Thaw,
    Usage,
)
from sweeper_workers.protocol.wire import Message


class AgentSetup(Message):
    """What every agent must know to run the sweep's trials."""

    job: Job
    context: LaunchContext
    needs: ResourceRequest
    variables: dict[str, str]
    """Those of the coordinator's environment that the node does not get in another way."""
    python: str


class Slot(Message):
    """Room for one attempt at a time, which an agent is ready to use."""

    agent: str
    number: int
    allocation: GpuAllocation


class Dispatch(Message):
    """An order for an agent."""

    slot: Slot
    order: Start | AttemptOrder


class Relayed(Message):
    """An event of an agent's local launcher. Its other events are messages already."""

    event: Lost | Crowded | LauncherNotice


class Unusable(Message):
    """From an agent, that it can run no trial; from Ray's driver, that the cluster can run none."""

    why: str


class RemoteLauncher(ABC):
    """Knows which slots a cluster has given, and which attempt runs in each."""

    def __init__(self, needs: ResourceRequest) -> None:
        self._needs = needs
        self._free: list[Slot] = []
        self._busy: dict[str, Slot] = {}
        self._slotless: dict[str, Slot] = {}
        """The attempts that are frozen, or thawed only to end, and the slots that they left."""
        self._events: list[LauncherEvent] = []
        self._said: set[LauncherNotice] = set()

    @property
    def jobs(self) -> int:
        jobs = self._needs.jobs
        return max(1, len(self._free) + len(self._busy)) if jobs == "auto" else jobs

    def resize(self, jobs: int | Literal["auto"]) -> None:
        self._needs = replace(self._needs, jobs=jobs)

    def has_room(self) -> bool:
        return bool(self._free) and len(self._busy) < self.jobs

    def vacancies(self) -> list[GpuAllocation]:
        return [slot.allocation for slot in reversed(self._free)]

    def start(self, order: Start, allocation: GpuAllocation) -> None:
        index = -1 - self.vacancies().index(allocation)
        slot = self._busy[order.token] = self._free.pop(index)
        self._dispatch(Dispatch(slot=slot, order=order))

    def thawable(self) -> set[str]:
        return {token for token, left in self._slotless.items() if self._free_like(left)}

    def send(self, order: AttemptOrder) -> None:
        token = order.token
        if isinstance(order, Thaw) and order.takes_slot:
            self._busy[token] = self._free_like(self._slotless.pop(token))[-1]
            self._free.remove(self._busy[token])
        if slot := self._busy.get(token) or self._slotless.get(token):
            self._dispatch(Dispatch(slot=slot, order=order))

    def _free_like(self, slot: Slot) -> list[Slot]:
        return [s for s in self._free if (s.agent, s.allocation) == (slot.agent, slot.allocation)]

    @abstractmethod
    def _dispatch(self, dispatch: Dispatch) -> None:
        """Send the order to the slot's agent, without waiting."""

    def _on_agent_message(self, message: Message) -> None:
        match message:
            case Slot():
                self._free.append(message)
            case (Usage() as event) | (NotFrozen() as event) | Relayed(event=Crowded() as event):
                self._events.append(event)
            case NowFrozen(token=token) if token in self._busy:
                self._slotless[token] = self._busy.pop(token)
                self._free.append(self._slotless[token])
                self._events.append(message)
            case (Ended() as end) | Relayed(event=Lost() as end) if end.token in self._slotless:
                del self._slotless[end.token]
                self._events.append(end)
            case (Ended() as end) | Relayed(event=Lost() as end) if end.token in self._busy:
                self._free.append(self._busy.pop(end.token))
                self._events.append(end)
            case Relayed(event=LauncherNotice() as notice):
                self._say(notice)

    def _remove_slots(self, agent: str, number: int | None = None) -> list[str]:
        """Forget one slot of the agent, or all. Returns the tokens of the attempts in them."""

        def is_meant(slot: Slot) -> bool:
            return slot.agent == agent and number in (None, slot.number)

        self._free = [slot for slot in self._free if not is_meant(slot)]
        tokens = [token for token, slot in (self._busy | self._slotless).items() if is_meant(slot)]
        for token in tokens:
            # The agent may be well, but the cluster is about to give its GPUs to someone else.
            self.send(Stop(token=token, kill=True))
            del (self._busy if token in self._busy else self._slotless)[token]
        return tokens

    def _say(self, notice: LauncherNotice) -> None:
        """Pass a notice on only once, because every agent learns the same about the libraries."""
        if notice not in self._said:
            self._said.add(notice)
            self._events.append(notice)

    def _take_events(self) -> list[LauncherEvent]:
        events, self._events = self._events, []
        return events


def bind_encrypted(socket: zmq.Socket[bytes], host: str, stack: ExitStack) -> Endpoint:
    """Bind to a free TCP port, with new CURVE keys. A peer without them gets no answer."""
    from zmq.auth.thread import ThreadAuthenticator  # It brings asyncio, which is slow to load.

    (server_public, server_secret), (public, secret) = zmq.curve_keypair(), zmq.curve_keypair()
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    stack.callback(authenticator.stop)
    authenticator.configure_curve_callback(credentials_provider=_AllowedKey(public))
    socket.curve_secretkey = server_secret
    socket.curve_server = True
    port = socket.bind_to_random_port(f"tcp://{host}")
    return Endpoint(
        address=f"tcp://{host}:{port}",
        server_key=server_public.decode(),
        public_key=public.decode(),
        secret_key=secret.decode(),
    )


@dataclass(frozen=True)
class _AllowedKey:
    """Tells ZeroMQ's authenticator to accept only the peers that have this public key."""

    key: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.key
