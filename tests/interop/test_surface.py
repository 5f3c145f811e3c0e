"""The promise to programs: nothing that is listed in `tests/surface/` goes away or changes."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import pytest

from harness import answers, builds, servers, surface
from harness.waiting import eventually
from harness.web import Api
from rocketmq import LOOPBACK, free_ports

pytestmark = pytest.mark.apogee_only


def pin(name: str, lines: Iterable[str]) -> None:
    """With `APOGEE_UPDATE=1`, new lines are added. None is ever taken away."""
    path, found = builds.REPOSITORY / f"tests/surface/{name}.txt", set(lines)
    pinned = set(path.read_text().splitlines())
    assert sorted(pinned - found) == [], "A program that uses these would break."
    if os.environ.get("APOGEE_UPDATE"):
        path.write_text("".join(f"{line}\n" for line in sorted(found)))
    else:
        assert sorted(found - pinned) == [], "To promise these, run this with APOGEE_UPDATE=1."


def test_the_commands_and_their_flags() -> None:
    pin("flags", surface.flags([]))


def test_what_the_commands_print_as_json(tmp_path: Path) -> None:
    pin("json", answers.members(tmp_path))


def test_the_names_of_the_doctors_checks() -> None:
    pin("checks", surface.checks())


def test_the_keys_of_a_config_file() -> None:
    pin("settings", surface.settings())


def test_the_http_api(api: Api) -> None:
    pin("http", surface.operations(json.loads(api.fetch("/api/v1/openapi.json").body)))


def test_the_sdk() -> None:
    pin("sdk", surface.sdk())


def test_what_is_stored_and_what_nodes_tell_each_other() -> None:
    pin("formats", surface.formats())


def test_the_metrics(tmp_path: Path) -> None:
    with servers.replicated(tmp_path) as brokers:
        brokers.kill()
        probes = [Api(f"{LOOPBACK}:{port}") for port in free_ports(len(brokers.nodes))]
        for node, probe in zip(brokers.nodes, probes, strict=True):
            node.arguments += ["--http-listen", probe.address]
            node.launch()
        brokers.wait_until_whole()
        nameserver = brokers.nameserver
        servers.cli(nameserver, "send", "orders", "paid")
        servers.cli(nameserver, "consume", "orders", "--group", "billing", "--count", "1")
        timer = servers.cli(nameserver, "send", "orders", "later", "--delay", "1h")
        servers.cli(nameserver, "timer", "cancel", timer["offset_id"])

        def check() -> None:
            pages = "".join(probe.fetch("/metrics").body.decode() for probe in probes)
            pin("metrics", surface.metrics(pages))

        eventually(check)
