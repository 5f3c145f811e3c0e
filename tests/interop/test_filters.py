"""The broker runs SQL92 filters, and clients trust it to."""

import pytest

from harness.client import FULL, JVM, Client, ClientError
from harness.cluster import Cluster
from harness.messages import Message, bodies, unique
from harness.waiting import becomes

BAD_SUBSCRIPTION = 23
MISSPELT, PLACE = "amount > 1 ADN city = 'Bern'", "line 1, column 12"
ORDERS = [
    Message("small", properties={"amount": "9", "city": "Zürich"}),
    Message("large", properties={"amount": "100", "city": "Zürich"}),
    Message("abroad", properties={"amount": "100", "city": "杭州"}),
    Message("unpriced", properties={"city": "Zürich"}),
    Message("shipped", tag="已发", properties={"amount": "250.5", "city": "Bern"}),
    Message("coupon", properties={"amount": "10", "city": "Bern", "coupon": "it's free"}),
]


@pytest.fixture(scope="module")
def topic(cluster: Cluster) -> str:
    topic = cluster.topic()
    cluster.witness.spread(topic, ORDERS)
    return topic


def expect(client: Client, topic: str, style: str, sql: str, expected: list[str]) -> None:
    """`expected` has to end with the last order, so that the others have all had their turn."""
    with client.subscribe(topic, unique("group"), style, sql=sql) as consumer:
        becomes(lambda: bodies(sorted(consumer.received(), key=lambda e: e.offset)), expected)


@pytest.mark.parametrize(
    ("name", "style"), [(name, "push") for name in FULL] + [(name, "lite") for name in JVM]
)
def test_a_consumer_gets_only_what_its_expression_selects(
    client: Client, topic: str, style: str
) -> None:
    sql = "amount >= 10 AND city IN ('Zürich', 'Bern') AND TAGS = '已付'"
    expect(client, topic, style, sql, ["large", "coupon"])


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("amount BETWEEN 9 AND 10", ["small", "coupon"]),
        ("amount IS NULL OR coupon = 'it''s free'", ["unpriced", "coupon"]),
        # A missing property is unknown, and so is its negation.
        ("NOT (amount < 10 OR city = 'Zürich' OR TAGS <> '已付')", ["abroad", "coupon"]),
        ("city STARTSWITH '杭' OR coupon CONTAINS 'free'", ["abroad", "coupon"]),
        ("amount > 250.25 OR coupon IS NOT NULL", ["shipped", "coupon"]),
    ],
)
def test_each_operator_selects_as_in_rocketmq(
    cluster: Cluster, topic: str, sql: str, expected: list[str]
) -> None:
    expect(cluster.witness, topic, "push", sql, expected)


@pytest.mark.parametrize("name", JVM)
def test_a_consumer_with_a_broken_expression_does_not_start(client: Client, topic: str) -> None:
    with pytest.raises(ClientError) as refusal:
        client.subscribe(topic, unique("group"), sql="amount > AND")

    assert refusal.value.code == BAD_SUBSCRIPTION


# Apache RocketMQ runs this as `amount > 1`.
@pytest.mark.apogee_only
@pytest.mark.parametrize("name", JVM)
def test_a_mistake_after_a_valid_start_is_refused_with_its_place(
    client: Client, topic: str
) -> None:
    with pytest.raises(ClientError, match=PLACE) as refusal:
        client.subscribe(topic, unique("group"), sql=MISSPELT)

    assert refusal.value.code == BAD_SUBSCRIPTION


# Go does not ask at its start, so it is its pulls that are refused.
@pytest.mark.apogee_only
@pytest.mark.parametrize("name", ["go"])
def test_a_consumer_that_started_with_a_mistake_logs_its_place_and_gets_nothing(
    client: Client, topic: str
) -> None:
    with client.subscribe(topic, unique("group"), sql=MISSPELT) as consumer:
        becomes(lambda: PLACE in client.log(), True)
        assert consumer.received() == []
