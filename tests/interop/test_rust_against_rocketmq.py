"""Apogee's own SDK and CLI are clients of Apache RocketMQ too."""

import os
import re
import subprocess
from pathlib import Path

from harness import builds, servers

TARGETS = ["sdk", "cli"]


def test_the_sdk_and_the_cli_pass_their_portable_tests_against_apache_rocketmq(
    tmp_path: Path,
) -> None:
    with servers.apache(tmp_path) as server:
        run = subprocess.run(
            ["cargo", "test", *(f"--test={target}" for target in TARGETS), "portable"],
            cwd=builds.REPOSITORY,
            env={**os.environ, "APOGEE_TEST_NAMESERVER": server.nameserver},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1800,
        )

    assert run.returncode == 0, run.stdout
    passed = [int(count) for count in re.findall(r"(?m)^test result: .* (\d+) passed", run.stdout)]
    assert len(passed) == len(TARGETS), run.stdout
    assert all(passed), run.stdout
