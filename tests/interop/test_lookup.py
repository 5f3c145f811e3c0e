"""Messages and offsets can be found again. Only Java's clients can ask."""

import time

import pytest

from harness.client import JVM, Client, ClientError
from harness.cluster import Cluster
from harness.messages import Delivery, Message, contents, numbered
from harness.waiting import becomes, eventually

# Each client that can look finds its own messages, and Java 5 finds those of the others.
senders = pytest.mark.parametrize(
    ("name", "sender"), [*((name, name) for name in JVM), ("java5", "go"), ("java5", "python")]
)


@senders
def test_a_key_finds_its_messages_in_that_topic_only(
    cluster: Cluster, client: Client, sender: str
) -> None:
    topic, other_topic = cluster.topic(queues=2), cluster.topic()
    placed, paid = Message("1 placed", keys="order-7 客户"), Message("2 paid", keys="order-7")
    cluster.client(sender).send(other_topic, Message("elsewhere", keys="order-7"))
    for message in (placed, Message("unrelated", keys="order-8"), paid):
        cluster.client(sender).send(topic, message)

    def find(key: str) -> list[Message]:
        found = client.call("find_by_key", topic=topic, key=key)
        return sorted(contents(map(Delivery.parse, found)))

    becomes(lambda: find("order-7"), [placed, paid])
    assert find("客户") == [placed]
    with pytest.raises(ClientError, match="no message"):
        find("order-9")


@senders
def test_a_unique_id_finds_its_message(cluster: Cluster, client: Client, sender: str) -> None:
    topic, messages = cluster.topic(), numbered("found", 3)
    wanted = [cluster.client(sender).send(topic, message) for message in messages][1]

    found = eventually(
        lambda: client.call("find_by_unique_id", topic=topic, id=wanted["unique_id"])
    )

    assert Delivery.parse(found) == cluster.stored(topic, 3)[1]


@pytest.mark.parametrize("name", JVM)
def test_an_offset_id_finds_its_message_even_in_a_batch(cluster: Cluster, client: Client) -> None:
    topic, (single, *batch) = cluster.topic(), numbered("found", 4)
    ids = [client.send(topic, single)["offset_id"]]
    ids += client.send(topic, *batch, how="send_batch")["offset_id"].split(",")

    found = [client.call("find_by_offset_id", topic=topic, id=each) for each in ids]

    assert contents(map(Delivery.parse, found)) == [single, *batch]


@pytest.mark.parametrize("name", JVM)
def test_min_and_max_offsets_bound_each_queue(cluster: Cluster, client: Client) -> None:
    topic = cluster.topic(queues=3)
    cluster.witness.spread(topic, numbered("counted", 5), queues=2)

    becomes(
        lambda: [client.call("bounds", topic=topic, queue=queue) for queue in range(3)],
        [[0, 3], [0, 2], [0, 0]],
    )


@pytest.mark.parametrize("name", JVM)
def test_a_time_finds_the_first_offset_stored_at_or_after_it(
    cluster: Cluster, client: Client
) -> None:
    topic, times = cluster.topic(), []
    for count, message in enumerate(numbered("timed", 3), start=1):
        cluster.witness.send(topic, message)
        times.append(cluster.stored(topic, count)[-1].stored_at)
        # No two messages may share a millisecond.
        becomes(lambda: time.time() * 1000 > times[-1] + 2, True)

    asked = [0, times[0], times[0] + 1, times[1], times[2], times[2] + 60_000]
    offsets = [client.call("offset_at", topic=topic, time=each) for each in asked]

    assert offsets == [0, 0, 1, 1, 2, 3]
