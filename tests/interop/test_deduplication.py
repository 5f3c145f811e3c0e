"""A client that sends a message again, as it does after a timeout, can have it stored once."""

import pytest

from harness.client import JAVA, Client
from harness.cluster import Cluster
from harness.messages import Message
from harness.waiting import becomes

# Spring's template and the Python client give each send a new id.
pytestmark = pytest.mark.parametrize("name", [*JAVA, "go"])

QUEUES = 2
MESSAGE = Message("paid")


def stored(cluster: Cluster, topic: str) -> int:
    return sum(cluster.witness.call("bounds", topic=topic, queue=q)[1] for q in range(QUEUES))


@pytest.mark.apogee_only
def test_a_resend_to_another_queue_gets_the_first_receipt_and_is_stored_once(
    cluster: Cluster, client: Client
) -> None:
    topic = cluster.topic(QUEUES, attributes={"+deduplicate": "true"})

    first, second = client.send(topic, MESSAGE, how="send_twice")

    assert second == first
    assert stored(cluster, topic) == 1
    # The same body under a new id is a new message.
    client.send(topic, MESSAGE)
    assert stored(cluster, topic) == 2


def test_by_default_a_resend_is_stored_again(cluster: Cluster, client: Client) -> None:
    topic = cluster.topic(QUEUES)

    first, second = client.send(topic, MESSAGE, how="send_twice")

    assert second["unique_id"] == first["unique_id"]
    becomes(lambda: stored(cluster, topic), 2)
