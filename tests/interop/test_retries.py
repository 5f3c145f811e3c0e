"""A message that a consumer fails on comes again, and after the last try is a dead letter."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import pytest

from harness.client import ALL, FULL, Client, Consumer
from harness.cluster import Cluster
from harness.messages import COMPRESSIBLE, Delivery, Message, bodies, contents, unique
from harness.servers import LEVEL_SECONDS, cli
from harness.waiting import PATIENTLY, PROMPTLY, becomes

POISON, HEALTHY = Message(COMPRESSIBLE), Message("healthy")
RETRIES = 2

# Apache RocketMQ 5.5 throws where it should make a dead letter for the Python client.
every_client = pytest.mark.parametrize(
    "name", [*FULL, pytest.param("python", marks=pytest.mark.apogee_only)]
)


@dataclass(frozen=True)
class Failing:
    """A consumer that was given `POISON`."""

    consumer: Consumer
    poison_id: str

    def dead_letter(self, cluster: Cluster) -> Delivery:
        (letter,) = cluster.stored(f"%DLQ%{self.consumer.group}", 1, PATIENTLY)
        assert (letter.message, letter.unique_id) == (POISON, self.poison_id)
        assert letter.properties["RETRY_TOPIC"] == self.consumer.topic
        return letter


def poison(
    cluster: Cluster,
    client: Client,
    group: str,
    failures: int,
    style: str = "push",
    **options: object,
) -> Failing:
    topic = cluster.topic()
    receipt = client.send(topic, POISON)
    consumer = client.subscribe(topic, group, style, failures={POISON.body: failures}, **options)
    return Failing(consumer, receipt["unique_id"])


@pytest.fixture(scope="module")
def failing(cluster: Cluster) -> Iterator[dict[tuple[str, str], Failing]]:
    """Starts them all together, so that their retries wait at the same time."""
    with ExitStack() as running:
        started = {}
        for name in ALL:
            client, group = cluster.client(name), unique("group")
            started[name, "once"] = poison(cluster, client, unique("new"), failures=1)
            if name == "python":
                # It has no limit of its own, so the group's counts.
                config = {"groupName": group, "retryMaxTimes": RETRIES}
                cluster.witness.call("put_group", address=cluster.broker, config=config)
            started[name, "always"] = poison(
                cluster, client, group, failures=RETRIES + 1, max_retries=RETRIES
            )
            running.enter_context(started[name, "once"].consumer)
            running.enter_context(started[name, "always"].consumer)
        yield started


def test_a_failed_message_comes_again_as_it_was(
    failing: dict[tuple[str, str], Failing], name: str
) -> None:
    once = failing[name, "once"]

    once.consumer.expect([POISON, POISON], PATIENTLY)

    seen = [(each.topic, each.unique_id, each.retries) for each in once.consumer.received()]
    assert seen == [(once.consumer.topic, once.poison_id, retries) for retries in (0, 1)]


# Apache RocketMQ takes 40 seconds, because the retry topic has no route when it is first asked for.
@pytest.mark.apogee_only
def test_the_first_retry_of_a_new_group_is_on_time(
    failing: dict[tuple[str, str], Failing], name: str
) -> None:
    once = failing[name, "once"]
    once.consumer.expect([POISON, POISON], PATIENTLY)

    first, second = once.consumer.received()

    assert LEVEL_SECONDS[3] <= (second.received_at - first.received_at) / 1000 < PROMPTLY


@every_client
def test_retries_back_off_and_end_in_a_dead_letter_that_keeps_everything(
    cluster: Cluster, failing: dict[tuple[str, str], Failing], name: str
) -> None:
    always = failing[name, "always"]

    letter = always.dead_letter(cluster)

    attempts = always.consumer.received()
    assert [each.retries for each in [*attempts, letter]] == [0, 1, 2, 3]
    for level, (before, after) in enumerate(pairwise(attempts), start=3):
        assert after.received_at - before.received_at >= LEVEL_SECONDS[level] * 1000


@pytest.mark.apogee_only
def test_a_redriven_dead_letter_reaches_its_group_alone_with_its_retries_afresh(
    cluster: Cluster, client: Client
) -> None:
    group = unique("group")
    config = {"groupName": group, "retryMaxTimes": 0}
    cluster.witness.call("put_group", address=cluster.broker, config=config)
    failed = poison(cluster, client, group, failures=1)
    with failed.consumer as consumer:
        failed.dead_letter(cluster)

        cli(cluster.nameserver, "dlq", "redrive", group, "--all")

        consumer.expect([POISON, POISON])
        again = consumer.received()[-1]
    assert (again.topic, again.unique_id, again.retries) == (consumer.topic, failed.poison_id, 0)
    # Other groups read the topic itself.
    assert contents(cluster.stored(consumer.topic, 1)) == [POISON]


@pytest.mark.parametrize("name", FULL)
def test_the_retry_of_a_committed_message_is_not_a_half_again(
    cluster: Cluster, client: Client
) -> None:
    topic, message = cluster.topic(), Message("committed")

    with (
        client.producer(unique("group")) as producer,
        client.subscribe(topic, unique("group"), failures={message.body: 1}) as consumer,
    ):
        # It leaves any check unanswered, so a second half would never come.
        producer.transact(topic, message, "commit")

        consumer.expect([message, message], PATIENTLY)
        assert producer.checks() == []


# The Python client never gives up.
@pytest.mark.parametrize("name", FULL)
def test_an_orderly_consumer_that_gives_up_leaves_a_dead_letter_and_goes_on(
    cluster: Cluster, client: Client
) -> None:
    stuck = poison(cluster, client, unique("group"), failures=99, style="orderly", max_retries=1)

    with stuck.consumer as consumer:
        client.send(consumer.topic, HEALTHY)
        stuck.dead_letter(cluster)

        becomes(lambda: bodies(consumer.received())[-1], HEALTHY.body)
        *attempts, _ = contents(consumer.received())
    # Go counts its retries from one later than Java does.
    assert attempts == [POISON] * (3 if client.name == "go" else 2)
