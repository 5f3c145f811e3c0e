"""Finds all that the writer left, and finishes what was pending."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from classic import Login
from harness import direct
from harness.access.codes import NO_PERMISSION, NO_TOPIC, Ask
from harness.access.scene import HOUR_MS, sending
from harness.frozen import files
from harness.frozen.node import SHOP, Message, Node, queue, stamped
from harness.kafka_wire.members import Classic
from harness.secure import ADMIN
from harness.waiting import becomes, eventually, now

Sent = Mapping[str, Any]


def check(folder: Path, directory: Path) -> None:
    """`directory / "data"` was made from `folder`, and is changed."""
    sent = json.loads((folder / "sent.json").read_text())
    with Node(directory, folder / "test.secret") as node:
        for part in _kafka, _messages, _groups, _transactions, _timers, _leases, _access:
            part(node, sent)
        node.restart()
        eventually(lambda: _all_came_once(node))
    files.store(directory / "data", "verify")


def _same(found: list[Message], sent: list[Message], is_copy: bool = False) -> None:
    """A copy has a place of its own, and has lost the properties that held it back."""
    assert [each["body"] for each in found] == [each["body"] for each in sent]
    for ours, theirs in zip(found, sent, strict=True):
        if is_copy:
            for name in "UNIQ_KEY", "KEYS":
                assert ours["properties"][name] == theirs["properties"][name]
        else:
            assert (ours["offset"], ours["position"]) == (theirs["offset"], theirs["position"])
            assert ours["properties"].items() >= theirs["properties"].items()


def _messages(node: Node, sent: Sent) -> None:
    _same(node.read("orders"), sent["orders"])
    _same(node.read("damaged"), sent["damaged"][::2])
    _same(node.read("trimmed"), [sent["trimmed"]])
    for order in sent["orders"]:
        by_key = node.call(
            Ask.QUERY_BY_KEY, {"topic": "orders", "key": order["properties"]["KEYS"]}
        )
        by_position = node.call(Ask.QUERY_BY_POSITION, {"offset": order["position"]})
        for reply in by_key, by_position:
            assert [each.body for each in direct.records(reply.body)] == [order["body"]]
    with node.link(ADMIN) as link:
        assert link.call(Ask.READ_TOPIC, {"topic": "dropped"}).code == NO_TOPIC
    added = node.send("orders", "added")
    assert added["offset"] == len(sent["orders"])
    assert added["position"] > sent["overdue"]["position"]


def _groups(node: Node, _: Sent) -> None:
    groups = json.loads(node.call(Ask.ALL_GROUPS, {}).body)["subscriptionGroupTable"]
    assert "deleted" not in groups
    assert groups["billing"]["retryMaxTimes"] == 7
    with node.link(ADMIN) as link:
        # It is stale, as the reset still stands.
        link.call(Ask.COMMIT_OFFSET, queue("rewound", "orders") | {"commitOffset": 3})
    for group, offset in ("billing", "2"), ("rewound", "1"):
        assert node.call(Ask.READ_OFFSET, queue(group, "orders")).fields["offset"] == offset
    assert not node.lock("rival")
    node.lock("holder", Ask.UNLOCK)
    assert node.lock("rival")


def _transactions(node: Node, sent: Sent) -> None:
    held = {each["body"] for each in node.held("transaction", "shop")}
    assert held == {"to-commit", "to-roll-back", "late-commit", "late-rollback"}
    _same(node.held("transaction", "unsure"), [sent["parked"]], is_copy=True)
    assert node.bodies("payments") == ["late-rollback"]
    assert node.end(sent["to-commit"], direct.COMMITTED) == 0
    assert node.end(sent["to-roll-back"], direct.ROLLED_BACK) == 0
    for name in "parked", "late-commit", "late-rollback":
        node.settle(sent[name], "commit")
    published = [sent[name] for name in ("late-rollback", "to-commit", "parked", "late-commit")]
    _same(node.read("payments"), published, is_copy=True)


def _timers(node: Node, sent: Sent) -> None:
    eventually(lambda: _same(node.read("timers", 1), [sent["overdue"]], is_copy=True))
    eventually(lambda: _same(node.read("%RETRY%retrying"), [sent["retry"]], is_copy=True))
    _same(node.held("timer", "timers"), [sent["far"]], is_copy=True)
    node.settle(sent["far"], "cancel")
    _same(node.held("dead-letter", "buried"), [sent["dead"]])
    node.settle(sent["dead"], "redrive")


def _leases(node: Node, _: Sent) -> None:
    def take(expected: tuple[str, int]) -> str:
        ticket, jobs = eventually(lambda: _pop_some(node))
        assert jobs == [expected]
        assert node.pop(HOUR_MS)[1] == []
        return ticket

    node.ack(take(("first", 2)), 0)
    node.ack(take(("blocked", 1)), 1)


def _pop_some(node: Node) -> tuple[str, list[tuple[str, int]]]:
    ticket, jobs = node.pop(HOUR_MS)
    assert jobs
    return ticket, jobs


def _kafka(node: Node, sent: Sent) -> None:
    with node.session() as session:
        topic = session.served("events", 2)
        assert str(topic.id) == sent["topic_id"]
        assert [each.as_produced().hex() for each in session.log(topic)] == sent["batches"]
        # An idle producer is forgotten after a day. From then on only the dump shows it.
        if now() - sent["written_at"] < 23 * HOUR_MS:
            assert session.append(topic, stamped(sent["producer"], 0)) == 4
        assert session.append(topic, stamped(sent["producer"], 1)) == 5
        # Once a roster has another version, its members join again, and this has to as well.
        member = Classic(session, "readers", topic.name)
        member.id, member.generation = sent["member"]
        becomes(lambda: member.heartbeat()["error_code"], 0)
        committed = session.committed("readers", topic)
        assert (committed["committed_offset"], committed["metadata"]) == (3, "a note")
        assert session.committed("former", topic)["committed_offset"] == -1


def _access(node: Node, sent: Sent) -> None:
    for login in SHOP, Login(*sent["token"].split(".")):
        with node.link(login) as link:
            assert link.call(Ask.SEND, sending("orders"), b"allowed").code == 0
            assert link.call(Ask.SEND, sending("jobs"), b"denied").code == NO_PERMISSION
    assert "54321" in json.dumps(node.overview()["quotas"])
    assert node.audit("dropped", "done")
    (shown,) = node.cli("config", "show")["sets"]
    changed = {each["key"]: each["value"] for each in shown["settings"] if each["overridden"]}
    assert changed["max_timers_per_topic"] == "12345"


def _all_came_once(node: Node) -> None:
    assert node.bodies("timers") == ["fired", "overdue"]
    assert node.bodies("%RETRY%retrying") == ["retry"]
    assert node.bodies("%RETRY%buried") == ["redriven", "dead"]
    assert len(node.read("payments")) == 4
    assert node.call(Ask.READ_OFFSET, queue("workers", "jobs")).fields["offset"] == "3"
    owners = {
        "timer": ["timers", "%RETRY%retrying"],
        "transaction": ["shop", "unsure"],
        "dead-letter": ["buried"],
    }
    assert not [it for kind in owners for owner in owners[kind] for it in node.held(kind, owner)]
