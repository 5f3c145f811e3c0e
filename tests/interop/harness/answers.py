"""The members of what each command prints with `--json`, found by running it."""

import json
from collections.abc import Iterator
from pathlib import Path

from harness.access.codes import Ask
from harness.direct import position_in
from harness.frozen import files
from harness.secure import ADMIN, Secured

# In an order in which each has something to show.
BEFORE_DEAD_LETTERS = """
topic create orders --queues 1 --attribute deduplicate=true
topic update orders --writable true
group create billing --attribute strict.subscriptions=true
group update billing --retry-policy 1s..10m
send orders later --key later --delay 1h
send orders placed --key order --tag paid --property region=eu
"""
AFTER = """
consume orders --group billing --count 1
message orders --key order
topic list
topic show orders
group reset billing orders --to earliest
group list
group show billing
doctor
dlq list billing
dlq show billing --key order
dlq export billing
dlq redrive billing --all
dlq discard shipping --all
timer list orders
timer cancel --topic orders --key later
send orders half --key one --transaction pending
send orders half --key two --transaction pending
transaction list
transaction recheck --key one
transaction commit --key one
transaction rollback --key two
user create shop
user update shop --generate-password
user token create shop --label ci --expires 1h
user token list shop
acl allow shop publish topic:orders --source 10.0.0.0/8
acl deny shop publish topic:other
acl list
quota set user shop --messages 1000 --bytes 1MiB
quota list
user list
user show shop
user whoami
acl remove shop topic:other
quota unset user shop
user delete shop
audit
config set retention=24h
config show
config unset retention
store trim --before 12h --yes
cluster status
cluster share broker-a
cluster drain broker-a
group delete billing
topic delete orders
"""


def members(directory: Path) -> Iterator[str]:
    data, backup = directory / "data", directory / "backup"
    with Secured(directory, "--transaction-check-delay", "1h") as server:
        login = ["--user", ADMIN.user, "--password", ADMIN.password, "-n", server.nameserver]
        for line in BEFORE_DEAD_LETTERS.strip().splitlines():
            yield from _run(line, *login)
        found = files.run("message", "orders", "--key", "order", "--json", *login)
        position = position_in(json.loads(found.stdout)["offset_id"])
        for group in "billing", "shipping":
            server.create_group(group)
            server.call(Ask.SEND_BACK, {"offset": position, "group": group, "delayLevel": -1})
        for line in AFTER.strip().splitlines():
            yield from _run(line, *login)
    yield from _run("store verify", "--data-dir", data)
    yield from _run("store salvage", "--data-dir", data)
    yield from _run("store backup", backup, "--data-dir", data)
    yield from _run("store restore", backup, "--data-dir", directory / "restored")


def _run(line: str, *more: str | Path) -> Iterator[str]:
    words = line.split()
    done = files.run(*words, "--json", *more)
    # The doctor finds the dead letters.
    assert done.returncode == (line == "doctor"), f"{line}: {done.stderr}"
    is_alone = words[0] in ("send", "consume", "message")
    name = " ".join(words[: 1 if is_alone else 3 if "token" in words else 2])
    for printed in done.stdout.splitlines():
        yield from _members(json.loads(printed), f"{name} ")


def _members(value: object, at: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{at}.{key}"
            yield from _members(member, f"{at}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _members(item, f"{at}[]")
    elif value is not None:
        yield f"{at}: {type(value).__name__}"
