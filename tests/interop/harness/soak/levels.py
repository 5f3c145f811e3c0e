"""Samples what each process holds, and judges whether that levels off."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import machine
from apogee_set import Node
from harness.actors import Actor
from harness.history import History

MEMORY, FILES, DISK = "anonymous memory, MB", "open files", "disk, MB"
GROWTH = 0.1
SLACK = {MEMORY: 4, FILES: 15, DISK: 2}
RULE = (
    f"The last quarter's median may not pass the limit: the second's 90th percentile, plus\n"
    f"{GROWTH:.0%}, plus {SLACK[MEMORY]} MB of memory, {SLACK[FILES]} files "
    f"or {SLACK[DISK]} MB of disk."
)


@dataclass
class Levels:
    """Of a run of so many `seconds`, whose first quarter is for warming up."""

    seconds: float
    # By figure and process, the samples of each quarter.
    _samples: dict[tuple[str, str], list[list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: [[] for _ in range(4)])
    )

    def note(self, figure: str, process: str, at: float, value: float) -> None:
        if at < self.seconds:
            self._samples[figure, process][int(4 * at / self.seconds)].append(value)

    def rows(self) -> Iterator[tuple[str, str, list[float], float]]:
        """A figure and a process, each quarter's median, and the limit. NaN stands for no samples.

        The limit is from a high percentile, since roles change and a restart empties the caches.
        """
        for (figure, process), quarters in sorted(self._samples.items()):
            medians = [statistics.median(each or [math.nan]) for each in quarters]
            second = sorted(quarters[1]) or [math.nan]
            limit = second[len(second) * 9 // 10] * (1 + GROWTH) + SLACK[figure]
            yield figure, process, medians, limit

    def rising(self) -> Iterator[str]:
        if not self._samples:
            yield "nothing was sampled"
        for figure, process, (*_, last), limit in self.rows():
            if not last <= limit:
                yield f"{process}, {figure}: {last:.1f}, with a limit of {limit:.1f}"


class Sampler(Actor):
    pause_seconds = 2

    def __init__(self, levels: Levels, nodes: Sequence[Node], dashboard_pid: int) -> None:
        super().__init__("sampler", History())
        self._levels, self._nodes, self._dashboard_pid = levels, nodes, dashboard_pid
        self._began = time.monotonic()

    def _turn(self) -> None:
        def note(figure: str, process: str, value: float) -> None:
            self._levels.note(figure, process, time.monotonic() - self._began, value)

        pids = {node.name: node.pid for node in self._nodes if node.is_running()}
        # A process may be killed meanwhile, and a file trimmed.
        for name, pid in (pids | {"dashboard": self._dashboard_pid}).items():
            with contextlib.suppress(OSError):
                note(MEMORY, name, machine.anonymous_mb(pid))
                note(FILES, name, len([*Path(f"/proc/{pid}/fd").iterdir()]))
        for node in self._nodes:
            with contextlib.suppress(OSError):
                note(DISK, node.name, machine.bytes_on_disk(node.data) / machine.MB)
