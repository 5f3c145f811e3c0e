"""A child process that speaks lines of JSON."""

import json
import select
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

ANSWER_SECONDS = 60


class Process:
    """Runs in `directory`, logs to `stderr.log` there, and is killed when its `with` block ends."""

    def __init__(
        self, command: Sequence[str | Path], directory: Path, environment: Mapping[str, str]
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._log = directory / "stderr.log"
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                command,
                cwd=directory,
                env={**environment, "HOME": str(directory)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._input.close()
        self._output.close()

    def kill(self) -> None:
        """Sends SIGKILL."""
        self._child.kill()
        self._child.wait()

    def terminate(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._child.terminate()
        return self._child.wait(ANSWER_SECONDS)

    def write(self, value: object) -> None:
        self._input.write(json.dumps(value).encode() + b"\n")
        self._input.flush()

    def answers_within(self, seconds: float) -> bool:
        readable, _, _ = select.select([self._output], [], [], seconds)
        return bool(readable)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def read(self) -> Any:
        if self.answers_within(ANSWER_SECONDS) and (line := self._output.readline()):
            return json.loads(line)
        # A late answer would be taken for that of the next request.
        self.kill()
        raise RuntimeError(f"The process exited or hung. {self._log} ends:\n{self.log()[-4000:]}")
