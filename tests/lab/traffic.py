"""A four-replica Service, and the requests that are made of it while a command runs."""

import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
WEB = "http://10.77.0.10:30080/"
MOST_REQUESTS = 36_000


def run(*command: object, stdin: str = "") -> str:
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True).stdout


def wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return held


def failure() -> str | None:
    try:
        status = urllib.request.urlopen(WEB, timeout=1).status
    except OSError as error:
        return str(error)
    return None if status == 200 else f"status {status}"


def answers() -> bool:
    return failure() is None


def deploy() -> None:
    run("kubectl", "apply", "-f", HERE / "files/workload.yaml")


def comes_up() -> bool:
    run("kubectl", "rollout", "status", "deploy/web", "--timeout=60s")
    # kube-proxy programs a new Service a moment after its pods are ready, and that is no loss of the tool's.
    is_up = wait(lambda: all(answers() for _ in range(20)), 60)
    # For two minutes, conntrack sends a request to a dead pod if it has the source port of one that an earlier run lost.
    run(HERE / "lab", "on", "cp", "conntrack", "-D", "-p", "tcp", "--dport", 30080, "--state", "SYN_SENT")
    return is_up


def start(done: threading.Event) -> list[bool]:
    """Calls twenty times a second until `done`. The list fills with whether each call was answered."""
    results: list[bool] = []

    def call() -> None:
        while not done.wait(0.05) and len(results) < MOST_REQUESTS:
            results.append((why := failure()) is None)
            if why is not None:
                print(f"a request failed at {time.strftime('%T')}: {why}", file=sys.stderr, flush=True)

    threading.Thread(target=call, daemon=True).start()
    return results
