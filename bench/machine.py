"""What Linux says about this machine, its processes and its files."""

import os
import platform
import resource
import subprocess
import time
from pathlib import Path

MB = 10**6
GB = 10**9


def _field(path: str, name: str) -> str:
    """The value on the `name: value` line of a file in /proc, or nothing."""
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


def _bytes(path: str, name: str) -> int:
    return int(_field(path, name).removesuffix(" kB") or 0) * 1024


def describe(directory: Path) -> str:
    """The hardware, the kernel and the file system that holds `directory`."""
    processor = _field("/proc/cpuinfo", "model name") or platform.machine()
    usage = subprocess.check_output(["df", "--output=fstype", directory], text=True)
    return (
        f"{processor}, {len(os.sched_getaffinity(0))} cores shared by server and load, "
        f"{_bytes('/proc/meminfo', 'MemTotal') / 2**30:.0f} GiB of memory, "
        f"Linux {platform.release()}, {usage.split()[-1]}"
    )


def cpu_seconds(pid: int) -> float:
    """User and system time, over all threads. /proc counts only in steps of 10 ms."""
    process_clock = ~pid << 3 | 2  # As clock_getcpuclockid(3) makes it.
    return time.clock_gettime(process_clock)


def bytes_on_disk(directory: Path) -> int:
    return sum(path.stat().st_blocks for path in directory.rglob("*")) * 512


def anonymous_mb(pid: int) -> float:
    return _bytes(f"/proc/{pid}/status", "RssAnon") / MB


def peak_resident_mb(pid: int) -> float:
    return _bytes(f"/proc/{pid}/status", "VmHWM") / MB


def tcp_buffers_mb() -> float:
    """Of the whole machine."""
    pages = int(_field("/proc/net/sockstat", "TCP").partition(" mem ")[2] or 0)
    return pages * os.sysconf("SC_PAGE_SIZE") / MB


def bytes_read_from_disk(pid: int) -> int:
    return int(_field(f"/proc/{pid}/io", "read_bytes"))


def bytes_written(pid: int) -> int:
    return int(_field(f"/proc/{pid}/io", "wchar"))


def drop_from_page_cache(directory: Path) -> None:
    """Evicts the files under `directory`, and no others."""
    for path in filter(Path.is_file, directory.rglob("*")):
        try:
            with path.open("rb") as file:
                os.fdatasync(file)  # Dirty pages would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except FileNotFoundError:
            continue  # The server has just renamed or deleted it.


def allow_most_open_files() -> int:
    """For this process and those that it starts. Returns how many that is."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def settle() -> None:
    """Lets the file system finish with deleted files, so that the next row does not pay."""
    os.sync()
    time.sleep(2)
