"""What a set of three brokers offers to those who measure or break it, whoever made the brokers."""

import abc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

SET = "broker-a"
REPLICAS = 3
CHANGE_SECONDS = 90


class Replica(Protocol):
    address: str

    @property
    def pid(self) -> int: ...

    def start(self) -> None:
        """On the same data and address as last time."""

    def kill(self) -> None: ...


@dataclass(frozen=True)
class Roles:
    """What the controller has decided. Brokers are named by their addresses."""

    epoch: int = 0
    master: str | None = None
    in_sync: frozenset[str] = frozenset()


R = TypeVar("R", bound=Replica)


class ReplicaSet(abc.ABC, Generic[R]):
    """Runs for the length of a `with` block, which begins once every broker is in sync."""

    brokers: Sequence[R]
    nameservers: Sequence[R]

    @property
    def nameserver(self) -> str:
        """As clients take it."""
        return ";".join(node.address for node in self.nameservers)

    @property
    def pids(self) -> list[int]:
        return [broker.pid for broker in self.brokers]

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_whole()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @abc.abstractmethod
    def start(self) -> None:
        """Starts every node."""

    @abc.abstractmethod
    def roles(self) -> Roles:
        """Empty while the controller does not answer."""

    @abc.abstractmethod
    def hand_over(self) -> None:
        """Orders a slave to become the master."""

    def kill(self) -> None:
        for node in [*self.brokers, *self.nameservers]:
            node.kill()

    def master(self) -> R:
        roles = self.wait_for("a master", lambda roles: roles.master is not None)
        return next(broker for broker in self.brokers if broker.address == roles.master)

    def slaves(self) -> list[R]:
        master = self.master()
        return [broker for broker in self.brokers if broker is not master]

    def wait_until_whole(self, seconds: float = CHANGE_SECONDS) -> Roles:
        everyone = {broker.address for broker in self.brokers}
        return self.wait_for(
            "a master with every replica in sync",
            lambda roles: roles.master in everyone and roles.in_sync == everyone,
            seconds,
        )

    def wait_for(
        self, what: str, holds: Callable[[Roles], bool], seconds: float = CHANGE_SECONDS
    ) -> Roles:
        deadline = time.monotonic() + seconds
        while not holds(roles := self.roles()):
            if time.monotonic() > deadline:
                raise RuntimeError(f"Waited {seconds:g} s for {what}. {self.describe()}")
            time.sleep(0.05)
        return roles

    def describe(self) -> str:
        return str(self.roles())
