"""A send that cannot be honoured gets an error and takes no offset."""

import secrets

import pytest

from harness.client import ALL, JVM, Client, ClientError
from harness.cluster import Cluster
from harness.messages import Message, contents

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


@pytest.mark.apogee_only
@pytest.mark.parametrize(
    ("name", "how", "reason"),
    [(name, "send_delayed", "delay") for name in ALL]
    + [(name, "send_timed", "delay|timer") for name in JVM]
    + [(name, "send_transaction", "transaction") for name in [*JVM, "go"]],
)
def test_a_delay_or_a_transaction_is_refused_and_never_stored_as_a_plain_message(
    cluster: Cluster, client: Client, how: str, reason: str
) -> None:
    topic = cluster.topic()

    with pytest.raises(ClientError, match=f"(?i){reason}") as refusal:
        client.send(topic, Message("not plain"), how=how)

    assert (refusal.value.code or 0) > 0, "the error is not the broker's"
    assert_still_empty(cluster, client, topic)
