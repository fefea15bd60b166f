"""Thousands of Nodes on the lab's real apiserver: a status of real daemons, and rollouts over simulated hosts."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from lab import HERE, NEW, OLD, Lab, binary, fresh
from upgrades import Sample

DAEMONS = 1000
# Hosts are dealt out to these in turn, so stopping one makes every tenth agent hang.
PROCESSES = 10
UPGRADE = f"nodeagent upgrade -l big --to {NEW} --max-unavailable 50 -o json"
# Not subject to the apiserver's limits, and so not counted with the command's requests.
BYSTANDER = "KUBECONFIG=bystander.conf"
REQUESTS = r'^apiserver_request_total{.*,resource="(\w+)".*subresource="(\w*)",verb="(\w+)".* (\S+)$'
OF_A_ROLLOUT = ["configmaps", "events", "leases", "nodes", "poddisruptionbudgets", "pods", "replicasets", "volumeattachments"]
NEIGHBOURS = ["kube-apiserver", "etcd", "simulated-hosts"]


def hosts(count: int) -> dict[str, str]:
    return {f"big-{number:04}": f"127.1.{number // 250}.{number % 250 + 1}" for number in range(count)}


def node(name: str, address: str) -> dict:
    """With the 50 images that a kubelet reports, which are most of a real Node."""
    images = [{"names": [f"lab.local/team/app-{at}@sha256:{at:064}", f"lab.local/team/app-{at}:1.0"], "sizeBytes": 1 << 26} for at in range(50)]
    labels = {"big": "", "kubernetes.io/os": "linux", "kubernetes.io/hostname": name}
    status = {"addresses": [{"type": "InternalIP", "address": address}], "images": images}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def pod(name: str) -> dict:
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app", "uid": "app", "controller": True}
    spec = {"nodeName": name, "terminationGracePeriodSeconds": 0, "containers": [{"name": "app", "image": "lab.local/busybox:1"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}


@contextmanager
def apiserver_alone() -> Iterator[Lab]:
    """The controllers would find no kubelet behind these Nodes, and the scheduler would give each its DaemonSets."""
    with fresh() as lab:
        lab.run("""kubectl -n kube-system delete daemonset --all --cascade=foreground
            kubectl create namespace nodeagent-system
            kubectl -n nodeagent-system wait --for=create serviceaccount/default
            lab on cp cat /etc/kubernetes/super-admin.conf >bystander.conf
            lab on cp cat /etc/kubernetes/pki/ca.crt >ca.crt""")
        lab.on("cp", """rm /etc/kubernetes/manifests/kube-{scheduler,controller-manager}.yaml
            timeout 60 sh -c 'while pidof kube-scheduler kube-controller-manager; do sleep 0.2; done'""")
        yield lab


def measured(lab: Lab, place: list[str], command: str, code: int, meanwhile: Callable[[], None] = lambda: None) -> tuple[dict, dict]:
    """The command's seconds and peak memory, and its JSON."""
    with open(lab.dir / "out", "w+") as out, open(lab.dir / "errors", "w+") as errors:
        script = f"exec /usr/bin/time --format '%e %U %S %M' {command}"
        process = lab.spawn(*place, "sh", "-c", script, stdout=out, stderr=errors)
        while process.poll() is None:
            meanwhile()
            time.sleep(0.2)
    said = (lab.dir / "errors").read_text()
    if process.returncode != code:
        raise RuntimeError(f"{command} exits {process.returncode}:\n{said[-3000:]}")
    seconds, user, system, kib = map(float, said.splitlines()[-1].split())
    return {"seconds": seconds, "processor seconds": user + system, "MiB": kib / 1024}, json.loads((lab.dir / "out").read_text())


def named(prefix: str, figures: dict) -> Iterator[Sample]:
    return ((f"{prefix}/{name}", value) for name, value in figures.items())


def daemons(_: list[str]) -> Iterator[Sample]:
    """All in the node cp, each with its own identity and journal, and on that node's loopback."""
    with apiserver_alone() as lab:
        fleet = hosts(DAEMONS)
        lab.create([node(*host) for host in fleet.items()])
        lines = "".join(f"{name} {address}\n" for name, address in fleet.items())
        lab.run("""mkdir -p fleet/home; cp $NODEAGENT_HOME/{ca.crt,tls.crt,tls.key} fleet/home; cp $KUBECONFIG fleet/admin.conf
            while read -r name address; do
              KUBECONFIG=/dev/null nodeagent identity issue-node $name --address $address --out fleet/$name/etc/identity >/dev/null
              echo "listen = '$address:10280'" >fleet/$name/etc/config.toml
            done
            tar -c fleet | lab on cp tar -x -C /var/tmp
            lab on cp install /dev/stdin /usr/bin/time </usr/bin/time""", stdin=lines)
        lab.on("cp", (HERE / "start-daemons").read_text())
        command = "env KUBECONFIG=/var/tmp/fleet/admin.conf NODEAGENT_HOME=/var/tmp/fleet/home nodeagent status --all -o json"
        for title, hanging in [("", 0), (", a tenth hanging", DAEMONS // 10)]:
            if hanging:
                lab.on("cp", "kill -STOP $(cat /var/tmp/fleet/big-*0/pid)")
            for _ in range(3):
                figures, document = measured(lab, ["on", "cp"], command, 1 if hanging else 0)
                answers = [entry["status"] for entry in document["nodes"] if "status" in entry]
                if len(answers) != DAEMONS + 1 - hanging:
                    raise RuntimeError(f"{len(answers)} agents gave a status")
                # The daemons share the cores, so one's look at its host may run out of time.
                partial = sum(bool(status["unavailable"]) for status in answers)
                yield from named(f"status of {DAEMONS}{title}", figures | {"partial answers": partial})


@contextmanager
def simulated(lab: Lab, count: int) -> Iterator[list[subprocess.Popen]]:
    fleet = hosts(count)
    lab.create([node(*host) for host in fleet.items()] + [pod(name) for name in fleet])
    program, words = binary().parent / "examples/simulated-hosts", [f"{name}={address}" for name, address in fleet.items()]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        shares = (words[at::PROCESSES] for at in range(PROCESSES))
        processes = [stack.enter_context(lab.spawn("outside", "env", BYSTANDER, program, "ca.crt", *share, **pipes)) for share in shares]
        if any(process.stdout.readline() != "ready\n" for process in processes):
            raise RuntimeError("the simulated hosts did not start")
        # Each process reports its hosts in order.
        last = " ".join(list(fleet)[-PROCESSES:])
        lab.run(f"{BYSTANDER} kubectl wait nodes {last} --for=jsonpath={{.status.nodeInfo.kubeletVersion}}=v{OLD} --timeout=600s")
        yield processes


def set_limits(lab: Lab, limited: dict) -> None:
    """Gives the operator's requests a flow of their own, which the apiserver counts and may limit."""
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": True, "namespaces": ["*"]}
    rule = {"subjects": [{"kind": "User", "user": {"name": "kubernetes-admin"}}], "resourceRules": [everything]}
    schema = {"priorityLevelConfiguration": {"name": "benchmark"}, "matchingPrecedence": 100, "rules": [rule]}
    level = {"type": "Limited", "limited": limited}
    common = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "metadata": {"name": "benchmark"}}
    lab.create([common | {"kind": "PriorityLevelConfiguration", "spec": level}, common | {"kind": "FlowSchema", "spec": schema}])
    lab.run(f"{BYSTANDER} kubectl wait flowschema/benchmark --for=condition=Dangling=false")


def requests(lab: Lab, fate: str) -> float:
    metrics = lab.run(f"{BYSTANDER} kubectl get --raw /metrics")
    return sum(map(float, re.findall(rf'^apiserver_flowcontrol_{fate}_requests_total{{flow_schema="benchmark".* (\S+)$', metrics, re.M)))


def spent(lab: Lab) -> dict[str, float]:
    """So far: the processor seconds of the command's neighbours, and the requests, which by kind include the control plane's few."""
    rows = [line.split() for line in subprocess.check_output(["ps", "-eo", "cputimes=,comm="], text=True).splitlines()]
    seconds = {f"processor seconds of {name}": sum(float(row[0]) for row in rows if row[1] == name) for name in NEIGHBOURS}
    metrics = lab.run(f"{BYSTANDER} kubectl get --raw /metrics")
    kinds: Counter[str] = Counter()
    for resource, part, verb, count in re.findall(REQUESTS, metrics, re.M):
        # Only the simulated kubelets write a status.
        if resource in OF_A_ROLLOUT and part != "status":
            kinds[f"requests: {verb} {resource}"] += float(count)
    return seconds | {"API requests": requests(lab, "dispatched")} | kinds


def check_is_upgraded(lab: Lab, count: int) -> None:
    columns = "{range .items[*]}{.status.nodeInfo.kubeletVersion}{.spec.unschedulable} {end}"
    nodes = lab.run(f"{BYSTANDER} kubectl get nodes -l big -o jsonpath='{columns}'").split()
    if nodes != [f"v{NEW}"] * count or lab.run(f"{BYSTANDER} kubectl get pods -o name"):
        raise RuntimeError(f"not every node was drained, upgraded and put back: {set(nodes)}")


def rollout(count: int) -> Iterator[Sample]:
    with apiserver_alone() as lab, simulated(lab, count) as processes:
        set_limits(lab, {"nominalConcurrencyShares": 1000, "limitResponse": {"type": "Queue", "queuing": {"queueLengthLimit": 1000}}})
        yield from named(f"preview of {count}", measured(lab, ["outside"], f"{UPGRADE} --dry-run", 0)[0])
        os.kill(processes[0].pid, signal.SIGSTOP)
        try:
            yield from named(f"preview of {count}, a tenth hanging", measured(lab, ["outside"], f"{UPGRADE} --dry-run", 3)[0])
        finally:
            os.kill(processes[0].pid, signal.SIGCONT)
        sizes: dict[int, int] = {}

        def weigh() -> None:
            if (period := int(time.monotonic() / 20)) not in sizes:
                stored = json.loads(lab.run(f"{BYSTANDER} kubectl get --raw /api/v1/namespaces/nodeagent-system/configmaps"))
                sizes[period] = max(len(json.dumps(found)) for found in stored["items"])

        before = spent(lab)
        figures, _ = measured(lab, ["outside"], f"{UPGRADE} --yes", 0, weigh)
        figures |= {name: total - before.get(name, 0) for name, total in spent(lab).items()}
        figures |= {f"{name} for each node": figures[name] / count for name in ["API requests", "processor seconds"]}
        figures["largest object, KiB"] = max(sizes.values()) / 1024
        check_is_upgraded(lab, count)
        yield from named(f"rollout of {count}", figures)


def rough_rollout(_: list[str]) -> Iterator[Sample]:
    """The apiserver refuses what is past a few requests at once, and is killed midway, which expires its watches."""
    count, refused = 300, []
    with apiserver_alone() as lab, simulated(lab, count):
        set_limits(lab, {"nominalConcurrencyShares": 3, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}})

        def kill_midway() -> None:
            if not refused and (lab.dir / "errors").read_text().count(": done after") > count // 3:
                refused.append(requests(lab, "rejected"))
                lab.on("cp", "kill -KILL $(pidof kube-apiserver)")

        figures, _ = measured(lab, ["outside"], f"{UPGRADE} --yes", 0, kill_midway)
        check_is_upgraded(lab, count)
        if not refused or not refused[0]:
            raise RuntimeError("the apiserver was not killed, or had refused nothing by then")
        yield from named(f"rough rollout of {count}", figures | {"refused with 429": refused[0] + requests(lab, "rejected")})
