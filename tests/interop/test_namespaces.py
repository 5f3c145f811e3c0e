"""Clients put their namespace before every name, and the broker keeps those names apart."""

import pytest

from harness.client import FULL, Client
from harness.cluster import Cluster
from harness.messages import Message, contents, unique
from harness.waiting import PATIENTLY


@pytest.mark.parametrize("name", FULL)
def test_sends_checks_and_retries_stay_inside_their_namespace(
    cluster: Cluster, client: Client
) -> None:
    topic, namespace, group = cluster.topic(), unique("tenant"), unique("group")
    inner = cluster.topic(name=f"{namespace}%{topic}")
    outside, retried, checked = Message("outside"), Message("retried"), Message("checked")
    client.send(topic, outside)

    with (
        client.producer(unique("group"), namespace=namespace) as producer,
        client.subscribe(topic, group, namespace=namespace, failures={retried.body: 1}) as consumer,
    ):
        producer.answer_checks("commit")
        producer.send(topic, retried)
        producer.transact(topic, checked, "unknown")

        consumer.expect([retried, retried, checked], PATIENTLY)

    assert contents(cluster.stored(topic, 1)) == [outside]
    assert contents(cluster.stored(inner, 2)) == [retried, checked]
    assert contents(cluster.stored(f"%RETRY%{namespace}%{group}", 1)) == [retried]
