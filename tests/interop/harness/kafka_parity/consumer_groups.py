"""Scenes about groups with `group.protocol=consumer`."""

from harness.kafka_parity import classic_groups
from harness.kafka_parity.classic_groups import listed
from harness.kafka_parity.stage import Stage
from harness.kafka_wire.codec import Fields, versions
from harness.kafka_wire.members import Classic, Incremental
from harness.kafka_wire.session import Topic
from harness.waiting import becomes


def described(stage: Stage, group: str, v: int | None = None) -> Fields:
    return stage.session.call("ConsumerGroupDescribe", v, group_ids=[group])


def assignable(stage: Stage, name: str, partitions: int = 1) -> Topic:
    """A new topic. Kafka's coordinator hears of one a little later than its broker."""
    topic = stage.session.topic(name, partitions)
    probe = Incremental(stage.session, f"probe-of-{name}", "probe")
    probe.join(topic)
    probe.comes_to_own(partitions)
    probe.heartbeat(member_epoch=-1)
    return topic


def every_version_of_a_consumer(stage: Stage) -> None:
    note, topic = stage.note, assignable(stage, "consumed", 2)
    for v in versions("ConsumerGroupHeartbeat"):
        # At version 0 the broker makes the id.
        member = Incremental(stage.session, f"consumer-{v}", "ann" if v else "")
        note(f"join {v}", member.join(topic, v=v, rack_id="rack"))
        note(f"acknowledge {v}", member.heartbeat(v, topic_partitions=member.assigned))
        note(f"nothing new {v}", member.heartbeat(v))
        note(f"describe {v}", described(stage, member.group, v))
        note(f"list {v}", listed(stage, member.group))
        note(f"leave {v}", member.heartbeat(v, member_epoch=-1))


def a_partition_moves_once_its_owner_lets_go(stage: Stage) -> None:
    note, session, group = stage.note, stage.session, "moving"
    topic = assignable(stage, "moved", 4)
    ann, bob = (Incremental(session, group, name) for name in ("ann", "bob"))
    note("ann joins", ann.join(topic, server_assignor="range"))
    note("ann has all", ann.acknowledge())
    everything, first_epoch = ann.assigned, ann.epoch

    def counted(reply: Fields) -> Fields:
        """An assignor may choose which partitions, but not how many."""
        topics = reply["assignment"] and reply["assignment"]["topic_partitions"]
        return {**reply, "assignment": topics and [len(each["partitions"]) for each in topics]}

    note("bob joins", bob.join(topic, server_assignor="range"))
    note("reconciling", listed(stage, group))
    note("ann is told to let go", counted(ann.heartbeat()))
    note("ann holds on", ann.heartbeat(topic_partitions=everything))
    note("bob still waits", bob.acknowledge())
    note("ann commits meanwhile", ann.commit(topic, 0))
    note("ann lets go", counted(ann.acknowledge()))
    note("bob gets them", counted(bob.heartbeat()))
    note("bob has them", bob.acknowledge())
    note("each has its own", ann.partitions() + bob.partitions())
    note("stable", listed(stage, group))

    lost = ann.heartbeat(member_epoch=first_epoch, topic_partitions=ann.assigned)
    note("the last epoch, after a lost reply", counted(lost))
    for name, epoch in [("an old", first_epoch), ("a future", ann.epoch + 1)]:
        given_up = ann.commit(
            topic, 0, partition=bob.partitions()[0], generation_id_or_member_epoch=epoch
        )
        note(f"a commit in {name} epoch", given_up, 113)
        asked = session.offsets(group, topic, 0, member_id=ann.id, member_epoch=epoch)
        note(f"offsets in {name} epoch", asked, 113)
    kept = ann.commit(
        topic, 0, partition=ann.partitions()[0], generation_id_or_member_epoch=first_epoch
    )
    note("a commit in an old epoch, of a partition that it kept", kept)
    note("a commit before version 9", ann.commit(topic, 0, v=8), 35)
    note("a stranger's commit", ann.commit(topic, 0, member_id="stranger"), 25)
    note("a commit from outside", session.commit(group, topic, 0), 25)
    note(
        "a member's offsets",
        session.offsets(group, topic, 0, member_id="ann", member_epoch=ann.epoch),
    )
    note(
        "a stranger's offsets", session.offsets(group, topic, 0, member_id="x", member_epoch=1), 25
    )
    note("offsets from outside", session.offsets(group, topic, 0))
    note("a stranger's heartbeat", ann.heartbeat(member_id="stranger"), 25)

    note("bob leaves", bob.heartbeat(member_epoch=-1))
    note("ann has all again", ann.heartbeat())
    ann.acknowledge()
    session.grow(topic.name, 5)
    ann.comes_to_own(5)
    note("a future epoch", ann.heartbeat(member_epoch=ann.epoch + 1), 110)
    note("an old epoch", ann.heartbeat(member_epoch=first_epoch), 110)
    note("ann joins again", {**ann.join(topic), "member_epoch": None})
    note("ann leaves", ann.heartbeat(member_epoch=-1))
    note("empty", listed(stage, group))


def subscriptions(stage: Stage) -> None:
    note, session = stage.note, stage.session
    one, two = assignable(stage, "match-1", 1), assignable(stage, "match-2", 2)
    assignable(stage, "match-3", 3)
    assignable(stage, "no-match-4", 4)
    ann, bob = (Incremental(session, "subscribed", name) for name in ("ann", "bob"))
    note("ann joins", ann.join(one))
    note("another topic as well", ann.heartbeat(subscribed_topic_names=[one.name, two.name]))
    note("one less", ann.heartbeat(subscribed_topic_names=[two.name]))
    ann.comes_to_own(2)

    ann.heartbeat(subscribed_topic_names=[], subscribed_topic_regex="match-[0-9]")
    ann.comes_to_own(6)
    note("a regex matches whole names", ann.assigned)
    bob.join(subscribed_topic_regex="match-[0-9]", subscribed_topic_names=None)

    def shares() -> list[int]:
        assert [member.acknowledge()["error_code"] for member in (ann, bob)] == [0, 0]
        return [len(member.partitions()) for member in (ann, bob)]

    becomes(shares, [3, 3])
    owned = [
        (t["topic_id"], index) for t in ann.assigned + bob.assigned for index in t["partitions"]
    ]
    note("uniform gives each partition to one member", len(set(owned)))


def refused_heartbeats(stage: Stage) -> None:
    note, session = stage.note, stage.session
    topic, ann = assignable(stage, "refusing"), Incremental(session, "refusing", "ann")
    note("an unknown group", ann.heartbeat(member_epoch=1), 69)
    note("an unknown assignor", ann.join(topic, server_assignor="other"), 112)
    note("a bad regex", ann.join(subscribed_topic_regex="("), 128)
    note("no group name", ann.join(topic, group_id=""), 42)
    note("no member id", ann.join(topic, member_id=""), 42)
    note("no subscription", ann.join(subscribed_topic_names=None), 42)
    note("no rebalance timeout", ann.join(topic, rebalance_timeout_ms=-1), 42)
    owned = [{"topic_id": topic.id, "partitions": [0]}]
    note("joining with partitions", ann.join(topic, topic_partitions=owned), 42)
    note("an epoch under -2", ann.heartbeat(member_epoch=-3), 42)
    note("-2 with no instance", ann.heartbeat(member_epoch=-2), 42)
    note("describe an unknown group", described(stage, "never-made"), 69)


def static_consumers(stage: Stage) -> None:
    note, session = stage.note, stage.session
    topic = assignable(stage, "static-consumers", 2)
    old, new = (Incremental(session, "static-consumers", name, "ann") for name in ("old", "new"))
    note("ann joins", old.join(topic))
    old.acknowledge()
    epoch = old.epoch
    note("her place is taken", new.join(topic), 111)
    note("she steps out", old.heartbeat(member_epoch=-2))
    note("her place is kept", described(stage, old.group))
    note("she returns", new.join(topic))
    note("her old self", old.heartbeat(member_epoch=epoch), 82)
    note("an unknown instance", new.heartbeat(instance_id="bob"), 25)
    note("she leaves for good", new.heartbeat(member_epoch=-1))


def the_two_protocols_meet(stage: Stage) -> None:
    note, session = stage.note, stage.session
    topic = assignable(stage, "met")
    Classic(stage.connect(), "met-classic", topic.name).settle(bytes(6) + b"\xff" * 4)
    Incremental(session, "met-consumer", "ann").join(topic)
    note("69 of a classic group", described(stage, "met-classic"), 69)
    note("15 of a consumer group", classic_groups.described(stage, "met-consumer"), 69)
    note("15 of it before version 6", classic_groups.described(stage, "met-consumer", 5))
    for kind in ("classic", "Consumer"):
        note(f"listed as {kind}", listed(stage, "met-consumer", types_filter=[kind]))
    note("delete it", session.call("DeleteGroups", groups_names=["met-consumer"]), 68)
    joined = Incremental(session, "met-classic", "bob").join(topic)
    note("a consumer joins a classic group", joined["error_code"])
    joined = Classic(session, "met-consumer", topic.name).join(3)
    note("a classic member joins a consumer group", joined["error_code"])


SCENES = [
    every_version_of_a_consumer,
    a_partition_moves_once_its_owner_lets_go,
    subscriptions,
    refused_heartbeats,
    static_consumers,
    the_two_protocols_meet,
]
