"""Running clients carry on when the broker comes back."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.client import ALL, Consumer
from harness.cluster import Cluster
from harness.messages import contents, numbered, unique
from harness.servers import Server
from harness.waiting import PATIENTLY, becomes, eventually

BEFORE, AFTER = numbered("before", 2), numbered("after", 2)


@pytest.fixture(scope="module")
def survivors(server: Server, cluster: Cluster) -> Iterator[dict[str, Consumer]]:
    """Restarts once under them all, since a client takes up to 30 seconds to register again."""
    with ExitStack() as running:
        consumers = {}
        for name in ALL:
            client, topic = cluster.client(name), cluster.topic()
            for message in BEFORE:
                client.send(topic, message)
            consumers[name] = running.enter_context(client.subscribe(topic, unique("group")))
        for consumer in consumers.values():
            consumer.expect(BEFORE)
        server.restart()
        yield consumers


def test_a_producer_and_a_consumer_continue_across_a_broker_restart(
    cluster: Cluster, survivors: dict[str, Consumer], name: str
) -> None:
    consumer = survivors[name]
    client, topic = consumer.client, consumer.topic

    first = eventually(lambda: client.send(topic, AFTER[0]), PATIENTLY)
    second = client.send(topic, AFTER[1])

    assert [first["offset"], second["offset"]] == [2, 3]
    assert contents(cluster.stored(topic, 4)) == BEFORE + AFTER
    # Delivery is at least once: what was not yet committed may come again.
    becomes(lambda: {each.offset for each in consumer.received()}, {0, 1, 2, 3}, PATIENTLY)
    assert all(each.message == (BEFORE + AFTER)[each.offset] for each in consumer.received())
