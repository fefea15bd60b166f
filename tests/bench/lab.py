"""A fresh lab for one measurement, and the tools that are run in it."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRIPT = HERE.parent / "lab/lab"
OLD, NEW = "1.32.2", "1.32.3"


def binary() -> Path:
    return Path(os.environ["NODEAGENT_BINARY"])


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


class Lab:
    def __init__(self, nodes: list[str], scratch: Path) -> None:
        self.nodes, self.dir = nodes, scratch
        self.environment = os.environ | {"LAB_ID": f"bench{os.getpid()}", "LC_ALL": "C.UTF-8"}

    def spawn(self, *arguments: object, **options: object) -> subprocess.Popen:
        return subprocess.Popen([SCRIPT, *map(str, arguments)], env=self.environment, cwd=self.dir, text=True, **options)

    def call(self, *arguments: object, stdin: str = "", codes: tuple[int, ...] = (0,)) -> str:
        """Output goes to files, not pipes: what the lab starts outlives the command that started it."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            process = self.spawn(*arguments, stdin=subprocess.PIPE, stdout=out, stderr=errors)
            process.communicate(stdin)
            out.seek(0)
            errors.seek(0)
            if process.returncode not in codes:
                raise RuntimeError(f"{arguments} exits {process.returncode}:\n{out.read()[-3000:]}{errors.read()[-3000:]}")
            return out.read()

    def run(self, script: str, **options: object) -> str:
        return self.call("outside", "bash", "-eo", "pipefail", "-c", script, **options)

    def on(self, node: str, script: str, **options: object) -> str:
        return self.call("on", node, "bash", "-eo", "pipefail", "-c", script, **options)

    def create(self, objects: list[dict]) -> None:
        self.run("kubectl create -f -", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def stopwatch(self, place: list[str], commands: dict[str, str], runs: int) -> dict[str, list[float]]:
        """Times the commands in turns, from inside `place`, so that entering the lab is not counted."""
        source = (HERE / "stopwatch.py").read_text()
        return json.loads(self.call(*place, "python3", "-c", source, runs, json.dumps(commands)))

    def playbook(self, name: str, variables: str = "") -> str:
        """Sets up SSH, pipelined and multiplexed, and returns the command that runs a playbook."""
        if not (self.dir / "inventory").exists():
            self.run("ssh-keygen -q -t ed25519 -N '' -f key")
            for node in self.nodes:
                self.on(node, "install -Dm600 /dev/stdin /root/.ssh/authorized_keys", stdin=(self.dir / "key.pub").read_text())
                self.on(node, "systemctl unmask ssh.service; systemctl enable --now ssh.service")
            hosts = (f"{node} ansible_host={self.call('address', node).strip()}" for node in self.nodes)
            (self.dir / "inventory").write_text("".join(f"{host} ansible_python_interpreter=/usr/bin/python3\n" for host in hosts))
            self.environment |= {
                "ANSIBLE_HOME": str(self.dir),
                "ANSIBLE_SSH_CONTROL_PATH_DIR": str(self.dir),
                "ANSIBLE_PIPELINING": "1",
                "ANSIBLE_HOST_KEY_CHECKING": "0",
                "ANSIBLE_SSH_COMMON_ARGS": "-o UserKnownHostsFile=/dev/null",
            }
        return f"ansible-playbook -i inventory --private-key key -e '{variables}' {HERE}/baselines/{name}.yml </dev/null"


@contextmanager
def fresh(*control_planes: str, **workers: str) -> Iterator[Lab]:
    """The guard removes the lab however this process ends."""
    with tempfile.TemporaryDirectory() as scratch:
        lab = Lab(["cp", *workers], Path(scratch))
        with lab.spawn("guard", stdin=subprocess.PIPE, start_new_session=True):
            lab.call("up", *control_planes, *(f"{name}={version}" for name, version in workers.items()))
            yield lab
