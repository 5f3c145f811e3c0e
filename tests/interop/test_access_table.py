"""Every request type on every listener but HTTP's, with four kinds of credentials.

The rows are in `harness/access/*_rows.py`. After them come the promises that no one row shows.
"""

import base64
import json
from collections.abc import Callable, Iterator

import pytest

from classic import Login, Reply
from harness import direct
from harness.access import classic_rows, codes, grpc, grpc_rows, kafka_rows
from harness.access.codes import NO_PERMISSION, OK, Ask
from harness.access.node import Secret
from harness.access.row import A_NODE, AN_ADMIN, ANY_USER, OPEN, Effect, Row, Who
from harness.access.scene import KEY, Fields, Scene, encoded, popping, pulling, sending
from harness.kafka_wire.batches import batch
from harness.kafka_wire.session import Session, fetched, fetching, produced, producing
from harness.secure import ADMIN, Secured, allow, deny
from harness.waiting import becomes, eventually

pytestmark = pytest.mark.apogee_only

TABLE = [*classic_rows.ROWS, *grpc_rows.ROWS, *kafka_rows.ROWS]
EVERYTHING = "publish,subscribe,view,administer"
TOPIC_FORBIDDEN = kafka_rows.FORBIDDEN["topic"]
HOLD_MS = 20_000


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Secured]:
    flags = ["--flush", "async", "--transaction-check-delay", "1s"]
    with Secured(tmp_path_factory.mktemp("secured"), *flags) as server:
        yield server
        log = server.log()
    assert "panicked" not in log
    assert "the-password-of" not in log
    assert server.secret() not in log


@pytest.fixture(scope="module")
def caller(tmp_path_factory: pytest.TempPathFactory) -> Iterator[grpc.Grpc]:
    with grpc.Grpc(tmp_path_factory.mktemp("grpc")) as caller:
        yield caller


@pytest.fixture(scope="module")
def outsider(server: Secured) -> Login:
    resources = ("topic:other*", "group:other*", "cluster:other")
    return server.user("outsider", *(allow(EVERYTHING, each) for each in resources))


@pytest.fixture
def scene(server: Secured, caller: grpc.Grpc) -> Iterator[Scene]:
    with Scene(server, caller) as scene:
        yield scene


@pytest.fixture
def theirs(server: Secured, caller: grpc.Grpc) -> Iterator[Scene]:
    with Scene(server, caller) as scene:
        yield scene


@pytest.mark.parametrize("listener", ["classic", "nameserver", "grpc", "kafka"])
def test_the_table_has_every_request_type_that_is_served(scene: Scene, listener: str) -> None:
    if listener == "grpc":
        served = grpc_rows.served(scene.channel)
    elif listener == "kafka":
        served = kafka_rows.served(scene.server.kafka)
    else:
        served = classic_rows.served(scene.server, listener)

    rows = [row for row in TABLE if row.listener == listener]
    assert served == {row.kind for row in rows if row.allowed != codes.UNSUPPORTED}


def credentials(row: Row, scene: Scene, outsider: Login) -> tuple[list[tuple[Who, int]], Who]:
    """Those that fall short, each with the code that it gets, and the least that will do."""
    if row.needs == A_NODE:
        wrong = Secret("the-secret-of-another-cluster")
        short = [(None, row.stranger), (wrong, row.wrong), (ADMIN, row.forbidden["cluster"])]
        return [*short], Secret(scene.server.secret())
    role = "admin" if row.needs == AN_ADMIN else "user"
    right = scene.user(*map(scene.rule, row.rules), role=role)
    tries: list[tuple[Who, int]] = [(None, row.stranger), (Login(right.user, "wrong"), row.wrong)]
    if row.needs == AN_ADMIN:
        mighty = scene.user(allow(EVERYTHING, "*"), role="operator")
        tries += [(each, row.forbidden["cluster"]) for each in (outsider, mighty)]
    elif row.needs in (OPEN, ANY_USER) or row.effect == Effect.LISTS:
        tries += [(outsider, row.allowed)]
    else:
        tries += [(outsider, row.forbidden[row.rules[0].split()[1]])]
        for lacking in row.rules if len(row.rules) > 1 else []:
            others = (scene.rule(each) for each in row.rules if each != lacking)
            tries += [(scene.user(*others), row.forbidden[lacking.split()[1]])]
    return tries, right


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_only_the_right_credentials_get_anything(row: Row, scene: Scene, outsider: Login) -> None:
    ask, (tries, right) = row.prepare(scene), credentials(row, scene, outsider)
    before = scene.snapshot()

    answers = [ask(who) for who, _ in tries]

    assert [each.code for each in answers] == [code for _, code in tries], answers
    assert scene.snapshot() == before
    for answer in answers:
        assert scene.body not in answer.whole
        if answer.code != row.allowed:
            assert answer.payload == b""
        elif row.needs != OPEN:
            assert scene.name.encode() not in answer.payload + answer.whole * (
                row.effect == Effect.LISTS
            )
    if isinstance(right, Login) and row.wrong != row.allowed:
        assert refusals(scene.server, right.user) == ["log in"]

    answer = ask(right)

    assert answer.code == row.allowed, answer
    if row.effect == Effect.CHANGES:
        assert scene.snapshot() != before, "the snapshot would not show what a refusal did"
    elif row.effect == Effect.READS:
        assert scene.body in answer.whole
    else:
        assert scene.body not in answer.whole
        assert row.effect == Effect.NONE or scene.name.encode() in answer.whole


def refusals(server: Secured, user: str) -> list[str]:
    return [it["what"] for it in server.audit(user, "refused") if it["user"] == user]


def test_the_audit_trail_has_who_was_refused_what_and_who_changed_what(scene: Scene) -> None:
    link, user = scene.link(login := scene.user(), "127.0.0.2"), login.user
    for _ in range(3):
        assert link.call(Ask.DELETE_TOPIC, {"topic": scene.topic}).code == NO_PERMISSION
    scene.server.add_rules(user, scene.rule("administer topic"))
    assert link.call(Ask.DELETE_TOPIC, {"topic": scene.topic}).code == OK

    entries = [it for it in scene.server.audit(scene.topic) if it["user"] == user]

    assert {(it["outcome"], it["what"], it["address"]) for it in entries} == {
        ("done", f"delete topic {scene.topic}", "127.0.0.2"),
        ("refused", f"administer the topic `{scene.topic}`", "127.0.0.2"),
    }
    assert sum(it["count"] for it in entries) == 4


def test_an_unsigned_request_is_a_strangers_on_a_connection_that_has_signed(scene: Scene) -> None:
    link = scene.link(ADMIN)
    assert link.call(Ask.WHO_AM_I, {}).code == OK
    link.login = None
    assert link.call(Ask.WHO_AM_I, {}).code == NO_PERMISSION

    calls = [scene.channel.call(who, "Heartbeat", {}).code for who in (ADMIN, None)]
    assert calls == [grpc.OK, grpc.UNAUTHORIZED]


def test_clients_that_would_take_a_refusal_for_an_answer_get_none(scene: Scene) -> None:
    old, go = scene.link(user := scene.user()), scene.link(user)
    old.envelope["version"], go.envelope["language"] = classic_rows.ROCKETMQ_5 - 1, "GO"
    before = scene.snapshot()

    with pytest.raises(ConnectionError):
        old.call(Ask.READ_OFFSET, scene.queue)
    go.ask(Ask.SEND_BACK, {"group": scene.group, "offset": scene.message.position})
    assert [go.call(Ask.WHO_AM_I, {}).code for _ in range(2)] == [OK, OK]

    assert len(refusals(scene.server, user.user)) == 2
    assert scene.snapshot() == before


def test_a_position_an_id_or_a_handle_opens_no_other_topic(scene: Scene, theirs: Scene) -> None:
    link, mine = scene.link(user := scene.owner()), {"topic": scene.topic, "group": scene.group}
    at, member = classic_rows.position(theirs), classic_rows.member(scene)
    handle = theirs.timer.receipt["recallHandle"]
    text = base64.urlsafe_b64decode(handle).replace(theirs.topic.encode(), scene.topic.encode())
    relabelled = base64.urlsafe_b64encode(text).decode()
    requests: list[tuple[Ask, Fields, int]] = [
        (Ask.QUERY_BY_POSITION, at, NO_PERMISSION),
        (Ask.QUERY_BY_POSITION, {"offset": theirs.timer.position}, NO_PERMISSION),
        (Ask.QUERY_BY_POSITION, {"offset": theirs.half.position}, NO_PERMISSION),
        # Whether a message is there is not told either.
        (Ask.QUERY_BY_POSITION, {"offset": theirs.message.position + 1}, NO_PERMISSION),
        (Ask.QUERY_BY_KEY, {"key": theirs.message.id, "indexType": "U"}, codes.NOT_FOUND),
        (Ask.FIND, at, OK),
        (Ask.FIND, {"key": theirs.message.id}, OK),
        (Ask.TIMELINE, at, NO_PERMISSION),
        (Ask.SEND_BACK, at | {"originTopic": scene.topic}, NO_PERMISSION),
        (Ask.SEND_BACK, at | {"delayLevel": -1}, NO_PERMISSION),
        (Ask.CONSUME_DIRECTLY, member | {"msgId": theirs.message.receipt["msgId"]}, NO_PERMISSION),
        (Ask.RECALL, {"recallHandle": handle}, NO_PERMISSION),
        (Ask.RECALL, {"recallHandle": relabelled}, codes.CANNOT_RECALL),
        (Ask.SETTLE_HELD, {"offset": theirs.timer.position, "action": "cancel"}, NO_PERMISSION),
        (Ask.SETTLE_HELD, {"offset": theirs.half.position, "action": "commit"}, NO_PERMISSION),
        (Ask.END_TRANSACTION, theirs.commit, NO_PERMISSION),
        (Ask.LIST_HELD, {"kind": "transaction", "owner": theirs.topic}, OK),
        (Ask.ACK, theirs.lease | scene.queue, codes.STALE_HANDLE),
        (Ask.NACK, theirs.lease | scene.queue, codes.STALE_HANDLE),
    ]
    named = grpc_rows.topic(scene)
    calls = [
        ("RecallMessage", named | {"recall_handle": handle}),
        ("RecallMessage", named | {"recall_handle": relabelled}),
        ("EndTransaction", grpc_rows.end(theirs) | named),
    ]
    before = [scene.snapshot(), theirs.snapshot()]

    replies = [link.call(code, {**mine, **fields}) for code, fields, _ in requests]
    called = [scene.channel.call(user, *each) for each in calls]

    assert [each.code for each in replies] == [code for *_, code in requests]
    assert {each.body for each in replies} == {b""}
    assert grpc.OK not in {each.code for each in called}
    assert [scene.snapshot(), theirs.snapshot()] == before


def test_a_forged_retry_shows_nothing_of_its_namesakes_life(scene: Scene, theirs: Scene) -> None:
    link = scene.link(scene.owner())
    forged = sending(f"%RETRY%{scene.group}", UNIQ_KEY=theirs.message.id, RETRY_TOPIC=theirs.topic)
    at = direct.position_in(link.call(Ask.SEND, forged, b"sent").fields["msgId"])

    def positions(reply: Reply) -> set[int]:
        return {int(event["position"]) for event in json.loads(reply.body)["events"]}

    assert positions(link.call(Ask.TIMELINE, {"offset": at})) == {at}
    assert positions(scene.do(Ask.TIMELINE, {"offset": at})) == {at, theirs.message.position}


def test_a_producer_groups_name_brings_no_checks_of_another_topic(
    scene: Scene, theirs: Scene
) -> None:
    def checked(login: Login) -> Callable[[], set[bytes]]:
        producing = {"clientID": login.user, "producerDataSet": [{"groupName": theirs.topic}]}
        questions = scene.listener(login, encoded(producing)).questions
        return lambda: {
            it.body.encode() for each in [*questions] for it in direct.records(each.body)
        }

    namesake = checked(scene.owner())
    assert theirs.half
    # It is due after theirs, in the same producer group.
    scene.send(TRAN_MSG="true", PGROUP=theirs.topic)

    becomes(namesake, {scene.body})
    becomes(checked(theirs.owner()), {theirs.body})
    assert namesake() == {scene.body}


def test_retry_and_dead_letter_topics_follow_their_group(scene: Scene) -> None:
    back = {"offset": scene.message.position, "group": scene.group}
    scene.do(Ask.SEND_BACK, back | {"delayMs": 0})
    scene.do(Ask.SEND_BACK, back | {"offset": scene.send().position, "delayLevel": -1})
    member = scene.link(scene.user(scene.rule("subscribe group")))
    other = scene.link(scene.user(allow(EVERYTHING, "topic:*"), allow(EVERYTHING, "group:other")))

    for topic in (f"%RETRY%{scene.group}", f"%DLQ%{scene.group}"):
        pull = pulling("TOOLS_CONSUMER", topic, hold_ms=HOLD_MS)
        assert scene.body in member.call(Ask.PULL, pull).body
        assert other.call(Ask.PULL, pull).code == NO_PERMISSION
        assert other.call(Ask.SEND, sending(topic), b"sent").code == NO_PERMISSION
        assert other.call(Ask.DELETE_TOPIC, {"topic": topic}).code == NO_PERMISSION


def sends(scene: Scene, user: Login) -> Callable[[], list[int]]:
    """The codes of a send by the classic protocol, gRPC and Kafka, each on a lasting connection."""
    link, session, topic = scene.link(user), scene.session(user), scene.kafka_topic
    return lambda: [
        link.call(Ask.SEND, sending(scene.topic), b"sent").code,
        scene.channel.call(user, "SendMessage", grpc.sending(scene.topic)).code,
        session.produce(topic, batch(b"sent"))["error_code"],
    ]


def test_deny_wins_over_a_closer_allow_on_connections_that_are_open(scene: Scene) -> None:
    user = scene.user(allow("publish", f"topic:{scene.topic}"))
    send = sends(scene, user)
    assert send() == [OK, grpc.OK, 0]
    scene.server.add_rules(user.user, deny("publish", "*"))
    assert send() == [NO_PERMISSION, grpc.FORBIDDEN, TOPIC_FORBIDDEN]
    scene.server.remove_rules(user.user, "*")
    assert send() == [OK, grpc.OK, 0]


@pytest.mark.parametrize("change", [{"password": "another"}, {"is_enabled": False}], ids=str)
def test_open_connections_lose_access_with_their_password(
    scene: Scene, change: dict[str, object]
) -> None:
    send = sends(scene, user := scene.owner())
    assert send() == [OK, grpc.OK, 0]
    scene.server.edit("update_user", user=user.user, **change)
    assert send() == [NO_PERMISSION, grpc.UNAUTHORIZED, TOPIC_FORBIDDEN]


def test_a_token_has_its_users_rules_until_it_is_revoked(scene: Scene, theirs: Scene) -> None:
    user = scene.owner().user
    token = Login(*scene.server.token(user).split("."))
    send = sends(scene, token)
    assert send() == [OK, grpc.OK, 0]
    assert sends(theirs, token)() == [NO_PERMISSION, grpc.FORBIDDEN, TOPIC_FORBIDDEN]

    (listed,) = next(it for it in scene.server.overview()["users"] if it["name"] == user)["tokens"]
    scene.server.edit("revoke_token", user=user, id=listed["id"])

    assert send() == [NO_PERMISSION, grpc.UNAUTHORIZED, TOPIC_FORBIDDEN]


def test_a_rule_holds_only_from_its_sources(scene: Scene) -> None:
    topic = f"topic:{scene.topic}"
    user = scene.user(
        allow("publish", topic, ["127.0.0.2/31"]), deny("publish", "*", ["127.0.0.3"])
    )

    def send(source: str) -> list[int]:
        with (
            grpc.coming_from(source, scene.server.grpc) as for_grpc,
            grpc.coming_from(source, scene.server.kafka) as for_kafka,
            Session(for_kafka) as session,
        ):
            assert session.log_in(*user) == 0
            channel = scene.channel._replace(address=for_grpc, name=source)
            return [
                scene.link(user, source).call(Ask.SEND, sending(scene.topic), b"sent").code,
                channel.call(user, "SendMessage", grpc.sending(scene.topic)).code,
                session.produce(scene.kafka_topic, batch(b"sent"))["error_code"],
            ]

    assert send("127.0.0.2") == [OK, grpc.OK, 0]
    assert (
        send("127.0.0.1") == send("127.0.0.3") == [NO_PERMISSION, grpc.FORBIDDEN, TOPIC_FORBIDDEN]
    )


def test_an_operator_sees_messages_but_no_body_and_changes_nothing(scene: Scene) -> None:
    link = scene.link(operator := scene.user(role="operator"))
    assert scene.timer
    assert scene.half
    listings: list[tuple[Ask, Fields]] = [
        (Ask.FIND, {"key": KEY, "topic": scene.topic}),
        (Ask.FIND, {"offset": scene.message.position}),
        (Ask.LIST_HELD, {"kind": "timer", "owner": scene.topic}),
        (Ask.LIST_HELD, {"kind": "transaction", "owner": scene.topic}),
        (Ask.LIST_HELD, classic_rows.dead_letters(scene)),
    ]
    for code, fields in listings:
        assert {each.body for each in direct.records(link.call(code, fields).body)} == {""}
    assert json.loads(link.call(Ask.READ_ACCESS, {}).body) == scene.server.overview()

    readers = [row for row in TABLE if row.effect == Effect.READS and row.kind != Ask.LIST_HELD]
    asks = [(row, row.prepare(scene)) for row in readers if row.kind != Ask.FIND]
    before = scene.snapshot()
    for row, ask in asks:
        assert ask(operator).code == row.forbidden["topic"], row
    assert link.call(Ask.DELETE_TOPIC, {"topic": scene.topic}).code == NO_PERMISSION
    assert scene.snapshot() == before


@pytest.mark.parametrize("code", [Ask.PULL, Ask.POP], ids=lambda code: code.name)
def test_a_held_poll_gives_nothing_once_its_rule_is_removed(scene: Scene, code: Ask) -> None:
    link = scene.link(user := scene.owner())
    if code == Ask.PULL:
        link.ask(code, pulling(scene.group, scene.topic, 1, HOLD_MS))
    else:
        assert scene.ticket
        link.ask(code, popping(scene.group, scene.topic, HOLD_MS))
    # Requests are begun in order, so the poll is held by now.
    assert user.user.encode() in link.call(Ask.WHO_AM_I, {}).body

    scene.server.remove_rules(user.user, f"topic:{scene.topic}*")
    scene.send()

    reply = link.answer()
    assert (reply.code, reply.body) == (NO_PERMISSION, b"")
    # Nor does it keep the message from the rest of its group.
    assert scene.body in scene.do(Ask.POP, popping(scene.group, scene.topic, HOLD_MS)).body


def test_a_held_receive_or_fetch_gives_nothing_once_its_rule_is_removed(scene: Scene) -> None:
    session = scene.session(user := scene.owner())
    assert scene.ticket
    session.send("Fetch", **fetching(scene.kafka_topic, {0: 1}, max_wait_ms=HOLD_MS, min_bytes=1))
    scene.channel.ask(user, "ReceiveMessage", grpc.receiving(scene.group, scene.topic, "20s"))
    becomes(lambda: scene.admin.call(Ask.GROUP_CONNECTIONS, scene.queue).code, OK)
    assert session.is_silent()

    scene.server.remove_rules(user.user, f"topic:{scene.topic}*")
    scene.send()

    received, part = scene.channel.answer(), fetched(session.receive())
    assert (received.code, scene.body in received.data) == (grpc.FORBIDDEN, False)
    assert (part["error_code"], part["records"] or b"") == (TOPIC_FORBIDDEN, b"")


def test_repeated_failures_are_slowed_for_that_user_and_address_alone(scene: Scene) -> None:
    user, other = scene.user(), scene.user()
    proven, guessing = scene.link(user), scene.link(Login(user.user, "wrong"))
    assert proven.call(Ask.WHO_AM_I, {}).code == OK

    def is_shut() -> None:
        remarks = [guessing.call(Ask.WHO_AM_I, {}).remark for _ in range(12)]
        assert "too many" in remarks[-1]
        assert "too many" in scene.link(user).call(Ask.WHO_AM_I, {}).remark

    assert "wrong" in guessing.call(Ask.WHO_AM_I, {}).remark
    eventually(is_shut)

    for link in (proven, scene.link(other), scene.link(user, "127.0.0.2")):
        assert link.call(Ask.WHO_AM_I, {}).code == OK
    again = scene.link(user)
    becomes(lambda: again.call(Ask.WHO_AM_I, {}).code, OK)


def test_an_application_with_the_last_password_shuts_nobody_out(scene: Scene) -> None:
    old = scene.user()
    scene.server.edit("update_user", user=old.user, password="the new one")

    remarks = [scene.link(old).call(Ask.WHO_AM_I, {}).remark for _ in range(30)]

    assert all("wrong" in remark for remark in remarks)
    assert scene.link(Login(old.user, "the new one")).call(Ask.WHO_AM_I, {}).code == OK


@pytest.mark.parametrize("owner", ["user", "topic"])
def test_a_send_over_its_quota_gets_each_protocols_signal(
    scene: Scene, theirs: Scene, owner: str
) -> None:
    link, session = scene.link(user := scene.owner()), scene.session(user)
    scene.server.quota(owner, user.user if owner == "user" else scene.topic, messages=1)

    # What is asked for goes through whole, and is paid for afterwards.
    reply = session.call("Produce", **producing(scene.kafka_topic, batch(*[b"sent"] * 100)))

    assert (produced(reply)["error_code"], reply["throttle_time_ms"] > 0) == (0, True)
    before = scene.snapshot()
    assert link.call(Ask.SEND, sending(scene.topic), b"sent").code == codes.BUSY
    assert scene.channel.call(user, "SendMessage", grpc.sending(scene.topic)).code == grpc.TOO_MANY
    assert scene.snapshot() == before
    assert sends(theirs, theirs.owner())() == [OK, grpc.OK, 0]


def test_a_new_kafka_connection_waits_out_the_debt_and_keeps_its_order(scene: Scene) -> None:
    first, second = scene.session(user := scene.owner()), scene.session(user)
    scene.server.quota("topic", scene.topic, messages=100)
    first.call("Produce", **producing(scene.kafka_topic, batch(*[b"sent"] * 300)))

    second.send("Produce", **producing(scene.kafka_topic, batch(b"unacknowledged"), acks=0))
    reply = second.call("Produce", **producing(scene.kafka_topic, batch(b"last")))

    assert (produced(reply)["error_code"], produced(reply)["base_offset"]) == (0, 302)
    # All that is still owed is for this message.
    assert reply["throttle_time_ms"] <= 11


@pytest.mark.parametrize("owner", ["user", "group"])
def test_a_delivery_over_its_quota_gets_each_protocols_signal(scene: Scene, owner: str) -> None:
    user, pull = scene.owner(), pulling(scene.group, scene.topic)
    puller, popper, session = scene.link(user), scene.link(user), scene.session(user)
    scene.server.quota(owner, user.user if owner == "user" else scene.group, size=1)
    assert scene.body in puller.call(Ask.PULL, pull).body

    # Each waits a while for its quota, so they wait together.
    puller.ask(Ask.PULL, pull)
    popper.ask(Ask.POP, popping(scene.group, scene.topic))
    scene.channel.ask(user, "ReceiveMessage", grpc.receiving(scene.group, scene.topic))
    reply = session.call("Fetch", **fetching(scene.kafka_topic, {0: 0}))

    answers = [puller.answer().code, popper.answer().code, scene.channel.answer().code]
    assert answers == [codes.FLOW_CONTROL, codes.TOO_MANY_POPS, grpc.TOO_MANY]
    # A fetch names no group.
    assert (reply["throttle_time_ms"] > 0) == (owner == "user")
    assert bool(fetched(reply)["records"]) == (owner == "group")
    assert scene.body in scene.do(Ask.PULL, pulling("TOOLS_CONSUMER", scene.topic)).body


def test_pulls_that_wait_out_a_short_debt_together_are_all_served(scene: Scene) -> None:
    puller, pulls = scene.link(scene.owner()), 28
    scene.server.quota("group", scene.group, messages=20)
    for _ in range(pulls):
        puller.ask(Ask.PULL, pulling(scene.group, scene.topic) | {"maxMsgNums": 1})
    assert [puller.answer().code for _ in range(pulls)] == [0] * pulls

    # But they run up no long one.
    for _ in range(10 * pulls):
        puller.ask(Ask.PULL, pulling(scene.group, scene.topic) | {"maxMsgNums": 1})
    assert {puller.answer().code for _ in range(10 * pulls)} == {0, codes.FLOW_CONTROL}


@pytest.mark.parametrize("code", [Ask.QUERY_BY_POSITION, Ask.QUERY_BY_KEY, Ask.FIND, Ask.LIST_HELD])
def test_a_lookup_counts_against_its_users_quota(scene: Scene, code: Ask) -> None:
    link, about = scene.link(user := scene.owner()), {"topic": scene.topic, "owner": scene.topic}
    fields = about | {"offset": scene.timer.position, "key": KEY, "kind": "timer"}
    scene.server.quota("user", user.user, size=1)

    first, second = link.call(code, fields), link.call(code, fields)

    assert scene.body in first.body
    assert (second.code, second.body) == (codes.BUSY, b"")
