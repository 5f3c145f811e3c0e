"""Orderly consumers lock their queues, and so keep each key's order through a rebalance."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise

import pytest

from harness.client import FULL, Client, Consumer
from harness.cluster import Cluster
from harness.messages import Delivery, Message, unique
from harness.waiting import PATIENTLY, becomes, eventually, now

# Every client's hash gives these a queue each.
KEYS = ["0", "1", "2", "3"]
WORK_MILLIS = 200
# Enough that the first member is still at work when the second joins.
BACKLOG_STEPS = 15

# The Python client leaves without unlocking the queues whose locks it has not yet renewed.
UNLOCKING = FULL
# To hand a queue over, Java 4.9 may take 40 seconds, and Go takes 60.
QUICKEST_FIRST = ["python", "spring", "java5", "java4", "go"]


class Group:
    """Orderly consumers of a topic in which each key goes through numbered steps."""

    def __init__(self, cluster: Cluster, client: str, subscribe: Callable[..., Consumer]) -> None:
        self.client, self._subscribe = cluster.client(client), subscribe
        self.topic, self.name = cluster.topic(len(KEYS)), unique("group")
        self.members: list[Consumer] = []
        self._steps = 0
        self._received_by_those_gone: list[Delivery] = []

    def send_step(self) -> None:
        for key in KEYS:
            message = Message(str(self._steps), keys=key)
            self.client.send(self.topic, message, how="send_by_key", key=key)
        self._steps += 1

    def join(self) -> Consumer:
        member = self._subscribe(self.topic, self.name, "orderly", work_ms=WORK_MILLIS)
        self.members.append(member)
        return member

    def leave(self, member: Consumer) -> None:
        # Clients unlock without waiting for their handlers.
        last = max(each.received_at for each in member.received())
        becomes(lambda: now() > last + 2 * WORK_MILLIS, True)
        self._received_by_those_gone += member.received()
        self.members.remove(member)
        member.stop()

    def expect_order(self) -> None:
        """Waits for every step that was sent, and checks how they came."""

        def caught_up() -> list[list[Delivery]]:
            got = [each for member in self.members for each in member.received()]
            got = sorted(got + self._received_by_those_gone, key=lambda each: each.received_at)
            by_key = [[each for each in got if each.message.keys == key] for key in KEYS]
            assert [len(steps(turns)) for turns in by_key] == [self._steps] * len(KEYS)
            return by_key

        for turns in eventually(caught_up, PATIENTLY):
            assert steps(turns) == [*range(self._steps)]
            # The Python client hands a queue over while its handler is still at work.
            if self.client.name != "python":
                assert min(b.received_at - a.received_at for a, b in pairwise(turns)) >= WORK_MILLIS

    def expect_order_until_it_reads(self, member: Consumer, queues: int) -> None:
        deadline = now() + PATIENTLY * 1000
        while True:
            self.send_step()
            self.expect_order()
            if len(queues_of(member)) == queues:
                return
            assert now() < deadline, f"it reads only the queues {queues_of(member)}"


def steps(deliveries: list[Delivery]) -> list[int]:
    """In the order in which they first came. A rebalance may repeat some."""
    return [*dict.fromkeys(int(each.message.body) for each in deliveries)]


def queues_of(member: Consumer) -> set[int]:
    return {each.queue for each in member.received()}


@pytest.fixture(scope="module", autouse=True)
def groups(cluster: Cluster) -> Iterator[dict[str, Group]]:
    """Rebalances them all at the start, since Go leaves the locks that it gives up to expire."""
    with ExitStack() as running:

        def rebalance(name: str) -> Group:
            group = Group(cluster, name, running.enter_context(cluster.members(name)))
            for _ in range(BACKLOG_STEPS):
                group.send_step()
            first = group.join()
            becomes(lambda: len(queues_of(first)), len(KEYS), PATIENTLY)
            group.join()
            return group

        yield {name: rebalance(name) for name in reversed(QUICKEST_FIRST)}


def test_a_queue_is_locked_for_its_consumer_in_that_group_only(
    cluster: Cluster, client: Client
) -> None:
    topic, group, message = cluster.topic(), unique("group"), Message("locked")
    cluster.witness.send(topic, message)

    with client.subscribe(topic, group, "orderly") as consumer:
        consumer.expect([message])
        assert not cluster.lock(topic, group, "rival")
        assert cluster.lock(topic, unique("other"), "rival")

    if client.name in UNLOCKING:
        becomes(lambda: cluster.lock(topic, group, "rival"), True)


@pytest.mark.parametrize("name", QUICKEST_FIRST)
def test_each_key_stays_in_order_as_one_member_joins_and_another_leaves(
    groups: dict[str, Group], name: str
) -> None:
    group = groups[name]
    first, second = group.members

    group.expect_order_until_it_reads(second, queues=2)

    if name in UNLOCKING:
        group.leave(first)
        group.expect_order_until_it_reads(second, queues=4)
