"""Topics and groups are created, changed and deleted by the official admin clients."""

import pytest

from harness.client import JAVA, Client, ClientError
from harness.cluster import Cluster
from harness.messages import Message, unique
from harness.waiting import PATIENTLY, becomes, eventually

NO_SUCH_TOPIC = 17

# Java 4.9 asks for `removeOffset` where 5 says `cleanOffset`. Apache RocketMQ 5.5 then keeps the
# offsets, and at once creates the group again.
deleters = pytest.mark.parametrize(
    "name", ["java5", pytest.param("java4", marks=pytest.mark.apogee_only)]
)


@pytest.mark.parametrize("name", [*JAVA, "go"])
def test_a_topic_is_created_grown_and_deleted(cluster: Cluster, client: Client) -> None:
    topic = unique("managed")

    for queues in (3, 6):
        client.call("put_topic", address=cluster.broker, topic=topic, queues=queues)
        cluster.expect_route(topic, queues)
    assert client.call("queue_count", topic=topic) == 6

    client.call("delete_topic", address=cluster.broker, topic=topic)

    for asked in ("queue_count", "topic_config"):
        with pytest.raises(ClientError) as refusal:
            cluster.witness.call(asked, address=cluster.broker, topic=topic)
        assert refusal.value.code == NO_SUCH_TOPIC


@pytest.mark.apogee_only
def test_a_topic_is_routable_as_soon_as_its_creation_is_answered(cluster: Cluster) -> None:
    for _ in range(20):
        topic = unique("prompt")
        cluster.witness.call("put_topic", address=cluster.broker, topic=topic, queues=2)
        assert cluster.witness.call("queue_count", topic=topic) == 2


def test_a_topic_keeps_its_attributes_through_changes(cluster: Cluster) -> None:
    topic = unique("typed")

    def put(queues: int, patch: dict[str, str]) -> tuple[int, int, dict[str, str]]:
        where = {"address": cluster.broker, "topic": topic}
        cluster.witness.call("put_topic", **where, queues=queues, attributes=patch)
        config = cluster.witness.call("topic_config", **where)
        assert (config["topicName"], config["perm"]) == (topic, 6)
        return config["readQueueNums"], config["writeQueueNums"], config["attributes"]

    fifo = {"message.type": "FIFO"}
    assert put(2, {"+message.type": "FIFO"}) == (2, 2, fifo)
    assert put(4, {}) == (4, 4, fifo)
    assert put(4, {"+reserve.time": "-1"}) == (4, 4, fifo | {"reserve.time": "-1"})
    assert put(4, {"-reserve.time": ""}) == (4, 4, fifo)


@pytest.mark.parametrize("name", JAVA)
def test_the_last_of_ten_thousand_queues_takes_messages(cluster: Cluster, client: Client) -> None:
    topic, message = unique("wide"), Message("far out")
    client.call("put_topic", address=cluster.broker, topic=topic, queues=10_000)
    cluster.expect_route(topic, queues=10_000)

    client.send(topic, message, queue=9_999)

    config = cluster.witness.call("topic_config", address=cluster.broker, topic=topic)
    assert config["writeQueueNums"] == 10_000
    becomes(lambda: client.call("bounds", topic=topic, queue=9_999), [0, 1])
    found = eventually(lambda: client.call("find_by_key", topic=topic, key="order-42"))
    assert [(each["body"], each["queue"]) for each in found] == [(message.body, 9_999)]


@deleters
def test_a_group_is_created_changed_and_deleted(cluster: Cluster, client: Client) -> None:
    group = unique("managed")
    where = {"address": cluster.broker, "group": group}

    for retries, enabled in ((5, True), (9, False)):
        config = {"groupName": group, "retryMaxTimes": retries, "consumeEnable": enabled}
        client.call("put_group", address=cluster.broker, config=config)
        assert config.items() <= client.call("group_config", **where).items()

    client.call("delete_group", **where)
    assert client.call("group_config", **where) is None


@deleters
def test_a_group_deleted_with_its_offsets_starts_afresh(cluster: Cluster, client: Client) -> None:
    topic, group, message = cluster.topic(), unique("doomed"), Message("read twice")
    cluster.witness.send(topic, message)
    with client.subscribe(topic, group) as consumer:
        consumer.expect([message])
        becomes(lambda: client.call("committed", topic=topic, group=group), [1], PATIENTLY)

    client.call("delete_group", address=cluster.broker, group=group)

    with client.subscribe(topic, group) as consumer:
        consumer.expect([message])


def test_a_group_is_created_by_its_first_consumer(cluster: Cluster, client: Client) -> None:
    topic, group, message = cluster.topic(), unique("new"), Message("hello")
    where = {"address": cluster.broker, "group": group}
    cluster.witness.send(topic, message)
    assert cluster.witness.call("group_config", **where) is None

    with client.subscribe(topic, group) as consumer:
        consumer.expect([message])

    assert cluster.witness.call("group_config", **where)["groupName"] == group
