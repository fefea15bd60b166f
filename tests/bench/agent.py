"""What one agent costs: a status, its memory and processor time, and its size."""

import time
from collections.abc import Iterator

from lab import NEW, Lab, binary, fresh
from upgrades import Sample

IDLE_SECONDS = 60
# The journal and its cache fill up to their bounds first.
WARM_UP, OPERATIONS = 1000, 1000


def memory_mib(lab: Lab, pid: str, kind: str = "Rss") -> float:
    return int(lab.on("w1", f"awk '/^{kind}:/ {{ print $2 }}' /proc/{pid}/smaps_rollup")) / 1024


def processor_seconds(lab: Lab, pid: str) -> float:
    return sum(int(line.split()[0]) for line in lab.on("w1", f"cat /proc/{pid}/task/*/schedstat").splitlines()) / 1e9


def status(lab: Lab) -> Iterator[Sample]:
    fleet = {"status --all/nodeagent": "nodeagent status --all", "status --all/ansible": lab.playbook("facts")}
    local = {"status/nodeagent": "nodeagent status", "status/by hand": "systemctl status kubelet && kubeadm version"}
    times = lab.stopwatch(["outside"], fleet, 7) | lab.stopwatch(["on", "w1"], local, 31)
    times |= lab.stopwatch(["outside"], {"doctor": "nodeagent doctor w1"}, 7)
    yield from ((name, seconds) for name, all_runs in times.items() for seconds in all_runs)


def footprint(lab: Lab) -> Iterator[Sample]:
    pid = lab.on("w1", "systemctl show nodeagent --property=MainPID --value").strip()
    # Threads that served the statuses end after ten seconds, and take their counts with them.
    time.sleep(12)
    before = processor_seconds(lab, pid)
    time.sleep(IDLE_SECONDS)
    yield "idle/processor", (processor_seconds(lab, pid) - before) / IDLE_SECONDS * 100
    yield "idle/memory", memory_mib(lab, pid)
    yield "idle/memory, anonymous", memory_mib(lab, pid, "Anonymous")

    def after(operations: int) -> float:
        lab.on("w1", f"for _ in $(seq {operations}); do nodeagent service start containerd --local --yes; done >/dev/null 2>&1")
        return memory_mib(lab, pid)

    warm = after(WARM_UP)
    yield "idle/memory, warm", warm
    yield "idle/memory, warm, anonymous", memory_mib(lab, pid, "Anonymous")
    yield "idle/growth", after(OPERATIONS) - warm


def costs(_: list[str]) -> Iterator[Sample]:
    with fresh(w1=NEW, w2=NEW) as lab:
        yield from status(lab)
        yield from footprint(lab)
    yield "size", binary().stat().st_size / 1e6
