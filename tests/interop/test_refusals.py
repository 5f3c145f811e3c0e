"""A send that cannot be honoured gets an error and takes no offset."""

import secrets

import pytest

from harness.client import Client, ClientError
from harness.cluster import Cluster
from harness.messages import Message, contents, numbered

MESSAGE_ILLEGAL = 13
LIMIT = 4 << 20


def assert_still_empty(cluster: Cluster, client: Client, topic: str) -> None:
    plain = Message("plain")
    assert client.send(topic, plain)["offset"] == 0
    assert contents(cluster.stored(topic, 1)) == [plain]


def test_an_oversize_message_gets_13_with_the_limit(cluster: Cluster, client: Client) -> None:
    topic = cluster.topic()
    # Random bytes, so that it is still too large once compressed.
    oversize = Message(secrets.token_urlsafe(LIMIT + 1024))

    with pytest.raises(ClientError, match=f"{LIMIT}|4 MiB") as refusal:
        client.send(topic, oversize)

    assert refusal.value.code == MESSAGE_ILLEGAL
    assert_still_empty(cluster, client, topic)


def test_a_timer_too_far_ahead_gets_13(cluster: Cluster, client: Client) -> None:
    topic = cluster.topic()

    with pytest.raises(ClientError) as refusal:
        client.send(topic, Message("too far"), timer="TIMER_DELAY_SEC", time=401 * 86_400)

    assert refusal.value.code == MESSAGE_ILLEGAL
    assert_still_empty(cluster, client, topic)


# Java refuses this by itself.
@pytest.mark.apogee_only
@pytest.mark.parametrize("name", ["go"])
def test_a_batch_with_a_delay_gets_13_and_is_not_delivered_at_once(
    cluster: Cluster, client: Client
) -> None:
    topic = cluster.topic()

    with pytest.raises(ClientError, match="batch") as refusal:
        client.send(topic, *numbered("batched", 2), how="send_batch", delay_level=1)

    assert refusal.value.code == MESSAGE_ILLEGAL
    assert_still_empty(cluster, client, topic)
