"""Drives the binary until its log has every kind of record and every pending state."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import direct
from harness.access.codes import Ask
from harness.access.scene import Listener, encoded, pulling
from harness.frozen import files
from harness.frozen.node import LIFE, LIFE_DAYS, ORDER_KEY, SHOP, Message, Node, queue, stamped
from harness.kafka_wire import batches
from harness.kafka_wire.members import Classic
from harness.secure import ADMIN, allow, deny
from harness.waiting import becomes, now

SECRET = "only-for-the-tests-of-frozen-data-and-no-secret-at-all\n"
CHECKS = ["--transaction-check-interval", "100ms", "--transaction-max-checks", "1"]
# Time enough to stop the broker first.
SOON_MS = 2_500
# A broker forgets deduplicated sends after two minutes.
FORGETTING_SECONDS = 180


def write(folder: Path, scratch: Path, is_patient: bool = False) -> None:
    """Only a writer that `is_patient` gets the record `SendsForgotten`."""
    scratch.mkdir(parents=True)
    (secret := scratch / "test.secret").write_text(SECRET)
    data = scratch / "data"
    sent: dict[str, Any] = {}
    with Node(scratch, secret, *CHECKS, "--flush", "async") as node:
        _trim(node, data, sent)
        sent["damaged"] = [node.send("damaged", f"number {it}") for it in range(5)]
        node.restart(signal.SIGKILL)
    # One in its payload, and the other in its envelope.
    files.flip(data, sent["damaged"][1]["position"] + 100)
    files.flip(data, sent["damaged"][3]["position"] + 20)
    files.store(data, "salvage")
    with Node(scratch, secret, *CHECKS) as node:
        if is_patient:
            node.send("deduplicated", "forgotten")
            becomes(lambda: _has_forgotten(data), True, FORGETTING_SECONDS)
        for part in _catalog, _dead_letters, _transactions, _access, _kafka, _leases, _timers:
            part(node, sent)
    sent["written_at"] = now()
    fates = (line["details"] for line in files.store(data, "dump") if line["kind"] == "fate")
    assert sent["overdue"]["position"] not in {int(it["first"]) for it in fates}, (
        "the broker was too slow to stop"
    )

    folder.mkdir(parents=True)
    files.store(data, "backup", folder / "backup")
    shutil.copytree(data, folder / "data", ignore=shutil.ignore_patterns("reserve", "spare"))
    _drop_padding(folder / "data")
    _drop_padding(folder / "backup")
    shutil.copy(secret, folder)
    (folder / "sent.json").write_text(json.dumps(sent, indent=1) + "\n")


def _has_forgotten(data: Path) -> bool:
    """Reads the files itself, since `store dump` needs the broker stopped."""
    state, variant = 5, b"\x09"
    return any(
        kind == state and frame.data[start + 16 :] == variant
        for frame in files.frames(data)
        for start, kind in frame.records()
    )


def _drop_padding(data: Path) -> None:
    ends = {frame.segment: frame.start + len(frame.data) for frame in files.frames(data)}
    for segment, end in ends.items():
        segment.write_bytes(segment.read_bytes()[:end])
    for path, content in files.contents(data).items():
        if not any(content):
            path.unlink()


def _trim(node: Node, data: Path, sent: dict[str, Any]) -> None:
    for topic in "trimmed", "damaged", "timers", "orders", "failing", "payments", "jobs":
        node.create_topic(topic)
    node.create_topic("deduplicated", attributes="+deduplicate=true")
    far = now() + (LIFE_DAYS - 1) * 86_400_000
    sent["far"] = node.send("timers", "far", TIMER_DELIVER_MS=far)
    first = files.segments(data)[0]
    node.send("trimmed", "x" * 70_000)
    node.send("trimmed", "the last to go")

    def is_trimmed() -> bool:
        node.call(Ask.TRIM, {"before": now(), "apply": True})
        return not first.exists() and sum(len(it.data) for it in files.frames(data)) < 60_000

    becomes(is_trimmed, True)


def _catalog(node: Node, sent: dict[str, Any]) -> None:
    sent["orders"] = [
        node.send("orders", f"order-{it} №{it} 🚀", TAGS="paid", region="eu") for it in range(3)
    ]
    sent["trimmed"] = node.send("trimmed", "kept")
    node.send("deduplicated", "once")
    node.create_topic("dropped")
    node.send("dropped", "gone")
    node.call(Ask.DELETE_TOPIC, {"topic": "dropped"})
    for group in "deleted", "billing", "rewound", "ordered", "workers", "buried", "retrying":
        node.create_group(group, retryMaxTimes=7)
    node.call(Ask.DELETE_GROUP, {"groupName": "deleted"})
    node.call(Ask.PULL, pulling("billing", "orders") | {"subscription": "paid"})
    node.call(Ask.COMMIT_OFFSET, queue("billing", "orders") | {"commitOffset": 2})
    node.call(Ask.COMMIT_OFFSET, queue("rewound", "orders") | {"commitOffset": 3})
    node.call(Ask.RESET_OFFSETS, queue("rewound", "orders") | {"group": "rewound", "offset": 1})


def _dead_letters(node: Node, sent: dict[str, Any]) -> None:
    def bury(body: str) -> Message:
        position = node.send("failing", body)["position"]
        node.call(Ask.SEND_BACK, {"offset": position, "group": "buried", "delayLevel": -1})
        return node.held("dead-letter", "buried")[-1]

    bury("expired")
    node.cli("config", "set", "dead_letter_retention=1s")
    becomes(lambda: len(node.held("dead-letter", "buried")), 0)
    node.cli("config", "set", f"dead_letter_retention={LIFE}", "max_timers_per_topic=12345")
    node.settle(bury("discarded"), "discard")
    node.settle(bury("redriven"), "redrive")
    sent["dead"] = bury("dead")


def _transactions(node: Node, sent: dict[str, Any]) -> None:
    def half(body: str, **more: object) -> Message:
        unchecked = {"PGROUP": "shop", "CHECK_IMMUNITY_TIME_IN_SECONDS": LIFE_DAYS * 86_400}
        return node.send("payments", body, TRAN_MSG="true", **unchecked | more)

    def parked() -> int:
        command = [
            "transaction",
            "list",
            "--producer-group",
            "unsure",
            "--state",
            "parked",
            "--json",
        ]
        login = ["--user", ADMIN.user, "--password", ADMIN.password, "-n", node.nameserver]
        return len(files.run(*command, *login).stdout.splitlines())

    commit, rollback = direct.COMMITTED, direct.ROLLED_BACK
    for body, first, second in (
        ("late-commit", rollback, commit),
        ("late-rollback", commit, rollback),
    ):
        sent[body] = half(body)
        assert node.end(sent[body], first) == 0
        assert node.end(sent[body], second) != 0
    sent["to-commit"], sent["to-roll-back"] = half("to-commit"), half("to-roll-back")

    heartbeat = encoded({"clientID": "unsure", "producerDataSet": [{"groupName": "unsure"}]})
    with closing(Listener(node.broker, ADMIN, heartbeat)):
        # It is sent twice, and at their first check the later supersedes the earlier.
        unsure = {"PGROUP": "unsure", "CHECK_IMMUNITY_TIME_IN_SECONDS": 1, "UNIQ_KEY": "7" * 32}
        _, sent["parked"] = half("parked", **unsure), half("parked", **unsure)
        becomes(parked, 1)
        node.settle(sent["parked"], "recheck")
        becomes(parked, 1)


def _access(node: Node, sent: dict[str, Any]) -> None:
    node.user(SHOP.user, allow("publish", "topic:*"), deny("publish", "topic:jobs"))
    sent["token"] = node.token(SHOP.user)
    node.quota("topic", "orders", messages=54321)


def _kafka(node: Node, sent: dict[str, Any]) -> None:
    with node.session() as session:
        topic = session.topic("events", 2)
        record = batches.Record(b"plain", b"key", [(b"region", b"eu")])
        sent["producer"] = session.new_producer()
        produced = [
            batches.batch(record, b"second"),
            batches.batch(b"squeezed " * 20, b"too", codec="gzip"),
            stamped(sent["producer"], 0),
        ]
        assert [session.append(topic, each) for each in produced] == [0, 2, 4]
        sent["batches"], sent["topic_id"] = [each.hex() for each in produced], str(topic.id)

        session.coordinator("former")
        assert session.commit("former", topic, 1)["error_code"] == 0
        topics = [{"name": topic.name, "partitions": [{"partition_index": 0}]}]
        assert session.call("OffsetDelete", group_id="former", topics=topics)["error_code"] == 0
        member = Classic(session, "readers", topic.name)
        member.settle()
        assert member.commit(topic, 3, metadata="a note")["error_code"] == 0
        sent["member"] = [member.id, member.generation]


def _leases(node: Node, _: dict[str, Any]) -> None:
    for body, key in ("first", "a"), ("blocked", "a"), ("done", "b"):
        node.send("jobs", body, **{ORDER_KEY: key})
    ticket, jobs = node.pop(SOON_MS)
    assert jobs == [("first", 1), ("done", 1)]
    node.ack(ticket, 2)
    assert node.lock("holder")


def _timers(node: Node, sent: dict[str, Any]) -> None:
    node.settle(node.send("timers", "recalled", TIMER_DELIVER_MS=now() + 3_600_000), "cancel")
    node.send("timers", "fired", TIMER_DELIVER_MS=now() + 200)
    becomes(lambda: node.bodies("timers"), ["fired"])
    sent["retry"] = node.send("failing", "retry")
    sent["overdue"] = node.send("timers", "overdue", TIMER_DELIVER_MS=now() + SOON_MS)
    back = {"offset": sent["retry"]["position"], "group": "retrying", "delayMs": SOON_MS}
    node.call(Ask.SEND_BACK, back)
