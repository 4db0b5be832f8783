"""The peak memory of a process."""

from pathlib import Path


def peak_bytes(status: str | None = None) -> int:
    """From the text of a `/proc/PID/status`, by default this process's.

    `ru_maxrss` would not do: it starts at the peak of the process that spawned this one.
    """
    status = status or Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
