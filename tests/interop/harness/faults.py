"""What can be done to a set under a workload. Each fault ends with the set whole again."""

import contextlib
import random
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apogee_set import ApogeeSet, Node
from harness.waiting import eventually
from harness.workload import RESUME_SECONDS, Workload

Fault = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def killed(*nodes: Node) -> Iterator[None]:
    # All the signals first, so that none outlives another by long enough to act.
    for node in nodes:
        node.signal(signal.SIGKILL)
    for node in nodes:
        node.wait()
    yield
    for node in nodes:
        node.launch()
    for node in nodes:
        node.wait_until_ready()


@contextlib.contextmanager
def frozen(*nodes: Node) -> Iterator[None]:
    for node in nodes:
        node.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for node in nodes:
            node.signal(signal.SIGCONT)


@dataclass(frozen=True)
class Trial:
    brokers: ApogeeSet
    workload: Workload

    def master(self) -> Node:
        return self.brokers.master()

    def slave(self) -> Node:
        return random.choice(self.brokers.slaves())

    def leader(self) -> Node:
        """The nameserver that leads Raft."""

        def find() -> Node:
            nodes = self.brokers.status().get("nameservers", [])
            leaders = [each["address"] for each in nodes if each["state"] == "leader"]
            assert len(leaders) == 1
            return next(node for node in self.brokers.nameservers if node.address in leaders)

        return eventually(find, RESUME_SECONDS)

    def others(self, *nodes: Node) -> Sequence[Node]:
        return [node for node in self.brokers.nodes if node not in nodes]

    def fail_over(self, fault: Fault) -> None:
        """The fault lasts until another master has done every kind of work."""
        before = self.brokers.wait_until_whole()
        with fault:
            after = self.brokers.wait_for(
                "another master", lambda roles: roles.master not in (None, before.master)
            )
            assert after.epoch > before.epoch
            self.workload.expect_progress(self.workload.followers)
        self.brokers.wait_until_whole()

    def lose_slave(self, slave: Node, fault: Fault) -> None:
        """The fault lasts until the master has gone on without it."""
        before = self.brokers.wait_until_whole()
        rest = before.in_sync - {slave.address}
        with fault:
            self.brokers.wait_for(f"{slave} to be left out", lambda roles: roles.in_sync == rest)
            self.workload.expect_progress(self.workload.followers)
        assert self.brokers.wait_until_whole().master == before.master
