"""Orderly consumers lock their queues, and so keep each key's order through a rebalance."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import pytest

from harness.client import ALL, Client, Consumer
from harness.cluster import Cluster
from harness.messages import Delivery, Message, numbered, unique
from harness.waiting import PATIENTLY, becomes, eventually, now

# Every client's hash gives these a queue each.
KEYS = ["0", "1", "2", "3"]
WORK_MILLIS = 200
# Enough that the first member is still at work when the second joins.
BACKLOG = range(20)
SHARED, LAST = range(20, 22), range(22, 24)


def send_steps(client: Client, topic: str, steps: range) -> None:
    for step in steps:
        for key in KEYS:
            client.send(topic, Message(str(step), keys=key), how="send_by_key", key=key)


def steps_by_key(deliveries: list[Delivery]) -> dict[str, list[int]]:
    """Each key's steps, in the order in which they first came. A rebalance may repeat some."""
    in_time = sorted(deliveries, key=lambda each: each.received_at)
    return {
        key: [*dict.fromkeys(int(e.message.body) for e in in_time if e.message.keys == key)]
        for key in KEYS
    }


def up_to(steps: range) -> dict[str, list[int]]:
    return {key: [*range(steps.stop)] for key in KEYS}


@dataclass(frozen=True)
class Pair:
    first: Consumer
    second: Consumer


@pytest.fixture(scope="module")
def pairs(cluster: Cluster) -> Iterator[dict[str, Pair]]:
    """Rebalances them all together, since Go leaves the locks that it gives up to expire."""
    with ExitStack() as running:

        def join(client: Client, topic: str, group: str) -> Consumer:
            member = client.subscribe(topic, group, "orderly", work_ms=WORK_MILLIS)
            return running.enter_context(member)

        def rebalance(client: Client) -> Pair:
            topic, group = cluster.topic(len(KEYS)), unique("group")
            send_steps(client, topic, BACKLOG)
            first = join(client, topic, group)
            becomes(lambda: all(steps_by_key(first.received()).values()), True, PATIENTLY)
            return Pair(first, join(client, topic, group))

        yield {name: rebalance(cluster.client(name)) for name in reversed(ALL)}


def test_each_key_stays_in_order_while_a_member_joins_and_another_leaves(
    cluster: Cluster, pairs: dict[str, Pair], name: str
) -> None:
    first, second = pairs[name].first, pairs[name].second
    client, topic, group = first.client, first.topic, first.group

    becomes(lambda: steps_by_key(first.received() + second.received()), up_to(BACKLOG), PATIENTLY)
    send_steps(client, topic, SHARED)
    becomes(lambda: steps_by_key(first.received() + second.received()), up_to(SHARED), PATIENTLY)
    assert len({each.queue for each in second.received()}) == 2
    assert not any(cluster.lock(topic, group, "rival", queue) for queue in range(len(KEYS)))

    before = eventually(lambda: at_rest(first))
    first.stop()
    send_steps(client, topic, LAST)
    becomes(lambda: steps_by_key(before + second.received()), up_to(LAST), PATIENTLY)

    everything = sorted(before + second.received(), key=lambda each: each.received_at)
    for key in KEYS:
        turns = [each for each in everything if each.message.keys == key]
        assert len({each.queue for each in turns}) == 1
        # Nobody began on a key while somebody was still at work on it.
        assert all(b.received_at - a.received_at >= WORK_MILLIS - 1 for a, b in pairwise(turns))


def at_rest(member: Consumer) -> list[Delivery]:
    """What it has received, once its handlers are done: clients do not wait for them to leave."""
    received = member.received()
    assert now() > max(each.received_at for each in received) + 2 * WORK_MILLIS
    return received


def test_a_queue_is_locked_for_one_group_until_its_consumer_leaves(
    cluster: Cluster, client: Client
) -> None:
    topic, group, messages = cluster.topic(), unique("group"), numbered("locked", 1)
    cluster.witness.spread(topic, messages)

    with client.subscribe(topic, group, "orderly") as consumer:
        consumer.expect(messages)
        assert not cluster.lock(topic, group, "rival")
        assert cluster.lock(topic, unique("other"), "rival")

    becomes(lambda: cluster.lock(topic, group, "rival"), True)
