"""Orderly consumers lock their queues, and so keep each key's order through a rebalance."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise

import pytest

from harness.client import ALL, FULL, Client, Consumer
from harness.cluster import Cluster
from harness.messages import Delivery, Message, unique
from harness.waiting import PATIENTLY, becomes, eventually, now

# Every client's hash gives these a queue each.
KEYS = ["0", "1", "2", "3"]
WORK_MILLIS = 200
# Enough that the first member is still at work when the second joins.
BACKLOG_STEPS = 15

# The Python client leaves without unlocking the queues whose locks it has not yet renewed.
leavers = pytest.mark.parametrize("name", FULL)


class Group:
    """Orderly consumers of a topic in which each key goes through numbered steps."""

    def __init__(self, cluster: Cluster, client: Client) -> None:
        self.client, self.topic, self.name = client, cluster.topic(len(KEYS)), unique("group")
        self.members: list[Consumer] = []
        self._steps = 0
        self._received_by_those_gone: list[Delivery] = []

    def send_step(self) -> None:
        for key in KEYS:
            message = Message(str(self._steps), keys=key)
            self.client.send(self.topic, message, how="send_by_key", key=key)
        self._steps += 1

    def join(self) -> Consumer:
        member = self.client.subscribe(self.topic, self.name, "orderly", work_ms=WORK_MILLIS)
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


@pytest.fixture(scope="module")
def groups(cluster: Cluster) -> Iterator[dict[str, Group]]:
    """Rebalances them all together, since Go leaves the locks that it gives up to expire."""
    with ExitStack() as running:

        def rebalance(client: Client) -> Group:
            group = Group(cluster, client)
            for _ in range(BACKLOG_STEPS):
                group.send_step()
            first = running.enter_context(group.join())
            becomes(lambda: len(queues_of(first)), len(KEYS), PATIENTLY)
            running.enter_context(group.join())
            return group

        yield {name: rebalance(cluster.client(name)) for name in reversed(ALL)}


def test_each_key_stays_in_order_as_a_member_joins(groups: dict[str, Group], name: str) -> None:
    group = groups[name]

    group.expect_order_until_it_reads(group.members[-1], queues=2)


@leavers
def test_each_key_stays_in_order_as_a_member_leaves(groups: dict[str, Group], name: str) -> None:
    group = groups[name]
    first, second = group.members
    group.expect_order_until_it_reads(second, queues=2)

    group.leave(first)

    group.expect_order_until_it_reads(second, queues=4)


def test_a_queue_is_locked_for_its_consumer_in_that_group_only(
    cluster: Cluster, client: Client
) -> None:
    topic, group, message = cluster.topic(), unique("group"), Message("locked")
    cluster.witness.send(topic, message)

    with client.subscribe(topic, group, "orderly") as consumer:
        consumer.expect([message])
        assert not cluster.lock(topic, group, "rival")
        assert cluster.lock(topic, unique("other"), "rival")

    if client.name in FULL:
        becomes(lambda: cluster.lock(topic, group, "rival"), True)
