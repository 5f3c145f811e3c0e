"""Nothing has to be set up, and the order of starting loses no message."""

import pytest

from harness.client import Client
from harness.cluster import Cluster
from harness.messages import numbered, unique


def test_a_send_creates_its_topic_and_a_later_subscriber_gets_it(
    cluster: Cluster, client: Client
) -> None:
    topic, messages = unique("new"), numbered("early", 8)

    for message in messages:
        client.send(topic, message)

    cluster.expect_route(topic, queues=4)
    with client.subscribe(topic, unique("group")) as consumer:
        consumer.expect(messages)


# Against Apache RocketMQ this is a race, which the consumer nearly always wins.
@pytest.mark.apogee_only
def test_a_subscriber_to_an_empty_topic_misses_nothing(cluster: Cluster, client: Client) -> None:
    topic, messages = cluster.topic(queues=4), numbered("at once", 8)

    with client.subscribe(topic, unique("group")) as consumer:
        cluster.witness.spread(topic, messages, queues=4)
        consumer.expect(messages)
