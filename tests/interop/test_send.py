"""What each client sends is what is stored."""

import pytest

from harness.client import JVM, Client
from harness.cluster import Cluster
from harness.messages import COMPRESSIBLE, Message, contents, numbered


def test_sends_are_stored_intact_where_their_receipts_say(cluster: Cluster, client: Client) -> None:
    topic, messages = cluster.topic(), numbered("single", 3)

    receipts = [client.send(topic, message) for message in messages]

    stored = cluster.stored(topic, 3)
    assert contents(stored) == messages
    assert [receipt["offset"] for receipt in receipts] == [0, 1, 2]
    assert [receipt["unique_id"] for receipt in receipts] == [each.unique_id for each in stored]


@pytest.mark.parametrize(
    # Apache RocketMQ stores this client's batch as one garbled message.
    "name",
    [*JVM, "go", pytest.param("python", marks=pytest.mark.apogee_only)],
)
def test_a_batch_is_stored_as_messages_at_consecutive_offsets(
    cluster: Cluster, client: Client
) -> None:
    topic, first = cluster.topic(), Message("before the batch")
    batch = [Message(f"批 {number}", keys=f"key-{number}") for number in range(3)]
    client.send(topic, first)

    receipt = client.send(topic, *batch, how="send_batch")

    stored = cluster.stored(topic, 4)
    assert receipt["offset"] == 1
    assert contents(stored) == [first, *batch]
    assert [each.offset for each in stored] == [0, 1, 2, 3]


def test_one_way_sends_are_stored_intact(cluster: Cluster, client: Client) -> None:
    topic, messages = cluster.topic(), numbered("one-way", 3)

    for message in messages:
        client.send(topic, message, how="send_oneway")

    assert sorted(contents(cluster.stored(topic, 3))) == messages


def test_a_compressed_body_is_stored_small_and_read_whole(cluster: Cluster, client: Client) -> None:
    topic, message = cluster.topic(), Message(COMPRESSIBLE)

    client.send(topic, message)

    (stored,) = cluster.stored(topic, 1)
    assert stored.message == message
    assert stored.stored_size < len(COMPRESSIBLE) / 10
