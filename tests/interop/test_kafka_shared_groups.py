"""A Kafka group is a group like any other, to RocketMQ clients and to operators."""

import json
import subprocess
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from apogee_set import environment
from harness import builds
from harness.actors import NIMBLE
from harness.cluster import Cluster
from harness.kafka import (
    BRISK,
    CLIENTS,
    HAVE_SERVER_SIDE,
    PLAIN,
    REBALANCE_SECONDS,
    SERVER_SIDE,
    KafkaClient,
    Member,
    Settings,
    expect,
    settle,
)
from harness.kafka_clients import KafkaClients
from harness.kafka_wire.members import Incremental
from harness.kafka_wire.session import Session
from harness.messages import bodies, unique
from harness.process import ANSWER_SECONDS
from harness.records import Record, held, one_each
from harness.servers import Apogee, cli
from harness.waiting import PATIENTLY, becomes, eventually
from harness.web import Api
from test_mqadmin import Mqadmin, mqadmin  # noqa: F401 (a fixture)

pytestmark = pytest.mark.apogee_only

COMMITTING: Settings = {"auto.commit.interval.ms": 100}
PROTOCOLS: dict[str, Settings] = {
    "classic": {**BRISK, **COMMITTING},
    "consumer": {**SERVER_SIDE, **COMMITTING},
}
each_protocol = pytest.mark.parametrize("settings", PROTOCOLS.values(), ids=list(PROTOCOLS))


def offsets(api: Api, group: str, topic: str) -> list[int]:
    answer = api.attempt("GET", f"/groups/{group}")
    assert answer.status == 200, answer.body
    return [int(it["committed"]) for it in answer.json()["queues"] if it["topic"] == topic]


def member_count(api: Api, group: str) -> int:
    return int(api.get(f"/groups/{group}")["member_count"])


def findings(nameserver: str) -> Any:
    """Other tests leave findings, so it may exit with 1."""
    command = [str(builds.apogee()), "doctor", "--json", "-n", nameserver]
    done = subprocess.run(command, env=environment(), capture_output=True, timeout=ANSWER_SECONDS)
    return json.loads(done.stdout)["findings"]


def test_a_group_changes_protocol_and_carries_on(
    kafka: KafkaClients, cluster: Cluster, api: Api
) -> None:
    topic, group, client = kafka.topic(), unique("group"), kafka["java"]

    def read_with_kafka(settings: Settings, label: str) -> None:
        client.produce(topic, records := one_each(label, 1) * 2)
        with client.join(topic, group, settings) as member:
            expect([member], records)

    read_with_kafka(PROTOCOLS["classic"], "first")
    client.produce(topic, [Record(b"second")])
    with cluster.witness.subscribe(topic, group) as consumer:
        becomes(lambda: bodies(consumer.received()), ["second"])
        becomes(lambda: offsets(api, group, topic), [3], PATIENTLY)
    becomes(lambda: member_count(api, group), 0)
    read_with_kafka(PROTOCOLS["consumer"], "third")
    read_with_kafka(PROTOCOLS["classic"], "fourth")

    assert offsets(api, group, topic) == [7]


@each_protocol
def test_kafka_members_are_refused_while_there_are_others(
    kafka: KafkaClients, cluster: Cluster, api: Api, settings: Settings
) -> None:
    topic, client, records = kafka.topic(), kafka["java"], [Record(b"only once")]
    (other,) = (it for it in PROTOCOLS.values() if it != settings)
    client.produce(topic, records)
    rocketmqs, kafkas = unique("group"), unique("group")

    with cluster.witness.subscribe(topic, rocketmqs), client.join(topic, kafkas, other) as member:
        expect([member], records)
        for group in (rocketmqs, kafkas):
            assert member_count(api, group) == 1
            with client.join(topic, group, settings) as late:
                becomes(lambda: len(late.errors()), 1)
                assert "protocol" in late.errors()[0].lower()
                assert late.fetched() == []
        assert member.revoked() == []


def test_a_rocketmq_member_is_refused_until_the_kafka_members_have_left(
    kafka: KafkaClients, cluster: Cluster, api: Api
) -> None:
    topic, group, client = kafka.topic(), unique("group"), kafka["confluent"]
    with client.join(topic, group, PROTOCOLS["classic"]) as member:
        settle([member], 1)
        with cluster.witness.subscribe(topic, group, settings=NIMBLE) as consumer:
            client.produce(topic, records := [Record(b"for Kafka")])
            expect([member], records)
            assert (
                "Kafka"
                in api.attempt("POST", f"/groups/{group}/receive", {"topic": topic}).body.decode()
            )
            assert (member_count(api, group), consumer.received()) == (1, [])

            member.close()
            client.produce(topic, [Record(b"for RocketMQ")])
            becomes(lambda: bodies(consumer.received()), ["for RocketMQ"], PATIENTLY)


@each_protocol
def test_operators_see_its_members_and_its_lag(
    kafka: KafkaClients,
    cluster: Cluster,
    api: Api,
    settings: Settings,
    mqadmin: Mqadmin,  # noqa: F811
) -> None:
    topic, group, client = kafka.topic(2), unique("group"), kafka["confluent"]
    client.produce(topic, one_each("read", 2))
    with client.join(topic, group, settings):
        becomes(lambda: offsets(api, group, topic), [1, 1])
    client.produce(topic, unread := [Record(b"not committed", partition=1)] * 3)

    def join(name: str) -> Member:
        return client.join(
            topic, group, {**settings, "client.id": name, "enable.auto.commit": "false"}
        )

    with join("alice") as alice, join("bob") as bob:
        shares = settle([alice, bob], 2)
        owners = ["alice", "bob"] if shares[0] == [0] else ["bob", "alice"]

        def check() -> None:
            shown = api.get(f"/groups/{group}")
            assert (shown["member_count"], shown["lag"]) == (2, len(unread))
            for owner, place in zip(owners, shown["queues"], strict=True):
                assert owner in (place["member"] or "")
            metrics, its = (
                api.metrics(),
                f'{{cluster="DefaultCluster",set="broker-a",group="{group}"}}',
            )
            assert [
                metrics.get(f"apogee_group_{it}{its}") for it in ("members", "lag_messages")
            ] == [2, 3]

        eventually(check)
        shown = cli(cluster.nameserver, "group", "show", group)
        assert [(it["committed"], it["lag"]) for it in shown["queues"]] == [(1, 0), (1, 3)]
        ids = sorted(it["id"] for it in shown["members"])
        assert ["alice" in ids[0], "bob" in ids[1]] == [True, True]
        assert [it for it in findings(cluster.nameserver) if group in str(it)] == []

        progress = mqadmin(f"consumerProgress -g {group}")
        assert progress.rows(topic, "broker-a", "1")[0][:3] == ["4", "1", "3"]
        connections = mqadmin(f"consumerConnection -g {group}")
        assert [len(connections.rows(it)) for it in ids] == [1, 1]
        assert connections.value(topic) == "*"


def for_each_kind(kafka: KafkaClients, story: Callable[[KafkaClient, Settings], None]) -> None:
    with ThreadPoolExecutor() as pool:
        classic = pool.submit(kafka.together, CLIENTS, lambda it: story(it, PROTOCOLS["classic"]))
        kafka.together(HAVE_SERVER_SIDE, lambda it: story(it, PROTOCOLS["consumer"]))
        classic.result()


def test_live_members_follow_a_reset(kafka: KafkaClients, cluster: Cluster, api: Api) -> None:
    def story(client: KafkaClient, settings: Settings) -> None:
        topic, group, records = kafka.topic(2), unique("group"), one_each("again", 2)
        kafka["franz"].produce(topic, records, PLAIN)
        with client.join(topic, group, settings) as member:
            expect([member], records)
            becomes(lambda: offsets(api, group, topic), [1, 1], REBALANCE_SECONDS)

            cli(cluster.nameserver, "group", "reset", group, topic, "--to=earliest")

            expect([member], records * 2)
            becomes(lambda: offsets(api, group, topic), [1, 1], REBALANCE_SECONDS)

    for_each_kind(kafka, story)


def test_a_late_commit_of_a_member_that_was_put_out_does_not_undo_a_reset(server: Apogee) -> None:
    """Java sends it with no epoch, as a tool would."""
    with Session(server.kafka) as session:
        topic, group = session.topic(unique("topic")), unique("group")
        member = Incremental(session, group, unique("member"))
        member.join(topic)
        member.comes_to_own(1)
        assert member.commit(topic, 1)["error_code"] == 0
        cli(server.nameserver, "group", "reset", group, topic.name, "--to=earliest")
        assert member.heartbeat()["error_code"] == 25

        assert member.commit(topic, 1, generation_id_or_member_epoch=-1)["error_code"] == 25
        assert session.committed(group, topic)["committed_offset"] == 0
        assert session.commit(group, topic, 1)["error_code"] == 0


def test_a_paused_group_gets_nothing_until_it_is_resumed(
    kafka: KafkaClients, cluster: Cluster, api: Api
) -> None:
    def story(client: KafkaClient, settings: Settings) -> None:
        topic, group, records = kafka.topic(), unique("group"), [Record(b"before")]
        kafka["franz"].produce(topic, records, PLAIN)
        with client.join(topic, group, settings) as member:
            becomes(lambda: offsets(api, group, topic), [1], REBALANCE_SECONDS)

            cli(cluster.nameserver, "group", "update", group, "--enabled=false")
            becomes(lambda: len(member.partitions()), 0, REBALANCE_SECONDS)
            kafka["franz"].produce(topic, [Record(b"held up")], PLAIN)
            kafka["franz"].read_all(topic, 2)
            # Once its join is refused, KafkaJS fetches its old partitions until a commit fails.
            reads_on = client.name == "kafkajs"
            if reads_on:
                becomes(lambda: Record(b"held up") in held(member.fetched()), True)
            else:
                assert held(member.fetched()) == records
            assert (offsets(api, group, topic), member_count(api, group)) == ([1], 0)

            cli(cluster.nameserver, "group", "update", group, "--enabled=true")
            if reads_on:
                kafka["franz"].produce(topic, [Record(b"after")], PLAIN)
            else:
                expect([member], [*records, Record(b"held up")])
            becomes(lambda: offsets(api, group, topic), [2 + reads_on], REBALANCE_SECONDS)

    for_each_kind(kafka, story)


def test_a_groups_name_is_free_text(kafka: KafkaClients, cluster: Cluster, api: Api) -> None:
    topic, group = kafka.topic(), unique('账单 team/a.b: "50%" @x?')
    path = f"/api/v1/groups/{urllib.parse.quote(group, safe='')}"
    kafka["java"].produce(topic, records := [Record(b"billed")])

    with kafka["java"].join(topic, group, PROTOCOLS["classic"]) as member:
        expect([member], records)
        shown = api.fetch(path).json()
        assert (shown["name"], shown["member_count"]) == (group, 1)
        label = group.replace('"', r"\"")
        becomes(lambda: any(f'group="{label}"' in name for name in api.metrics()), True)

    assert group in [it["name"] for it in cli(cluster.nameserver, "group", "list")]
    cli(cluster.nameserver, "group", "reset", group, topic, "--to=earliest")
    assert (
        cli(cluster.nameserver, "group", "show", group)["lag"] == api.fetch(path).json()["lag"] == 1
    )
    cli(cluster.nameserver, "group", "delete", group)
    api.fetch(path).problem(404)
