"""The controller over thousands of simulated hosts: its memory, and what it writes while nothing changes."""

import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import HERE, NEW, Lab
from scale import BYSTANDER, apiserver_alone, named, simulated
from upgrades import Sample

NAMESPACE = "nodeagent-controller"
# Longer than a round of checks at 5,000 nodes.
IDLE_SECONDS = 320
DRIVING_SECONDS = 90


def count_writes(lab: Lab) -> None:
    """Gives its writes two flows of their own, which the apiserver counts: Leases, and all else."""
    subject = {"kind": "ServiceAccount", "serviceAccount": {"name": NAMESPACE, "namespace": NAMESPACE}}
    verbs = ["create", "update", "patch", "delete", "deletecollection"]
    for name, resource, precedence in [("leases", "leases", 90), ("writes", "*", 100)]:
        rule = {"verbs": verbs, "apiGroups": ["*"], "resources": [resource], "clusterScope": True, "namespaces": ["*"]}
        rules = [{"subjects": [subject], "resourceRules": [rule]}]
        spec = {"priorityLevelConfiguration": {"name": "workload-low"}, "matchingPrecedence": precedence, "rules": rules}
        lab.create([{"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema", "metadata": {"name": name}, "spec": spec}])
        lab.run(f"kubectl wait flowschema/{name} --for=condition=Dangling=false")


def written(lab: Lab, flow: str) -> float:
    metrics = lab.run(f"{BYSTANDER} kubectl get --raw /metrics")
    return sum(map(float, re.findall(rf'^apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{flow}".* (\S+)$', metrics, re.M)))


def wait(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 1800
    while not holds():
        if time.monotonic() > deadline:
            raise RuntimeError(f"gave up waiting until {what}")
        time.sleep(5)


def declare(lab: Lab, freezes: list[dict]) -> None:
    spec = {"kubernetes": {"version": NEW}, "certificates": {}, "repair": {}, "pace": {"maxUnavailable": 50}, "freezes": freezes}
    policy = {"apiVersion": "nodeagent.internal/v1alpha1", "kind": "MaintenancePolicy", "metadata": {"name": "default"}, "spec": spec}
    lab.run("kubectl apply -f -", stdin=json.dumps(policy))


def counts(lab: Lab) -> dict[str, int]:
    found = json.loads(lab.run("kubectl get nodero -o json"))["items"]
    return found[0].get("status", {}).get("counts", {}) if found else {}


def usage(pid: int) -> tuple[float, float, float]:
    """Its resident and its peak memory in MiB, and its processor seconds."""
    status, stat = (Path(f"/proc/{pid}/{name}").read_text() for name in ["status", "stat"])
    if not status.startswith("Name:\tnodeagent"):
        raise RuntimeError(f"{pid} is not the controller")
    resident, peak = (int(re.findall(rf"{name}:\s*(\d+)", status)[0]) / 1024 for name in ["VmRSS", "VmHWM"])
    return resident, peak, sum(map(int, stat.split()[13:15])) / 100


def measure(count: int) -> Iterator[Sample]:
    """It runs beside the simulated hosts and not in a pod, with the shipped RBAC."""
    with apiserver_alone() as lab:
        manifests = HERE.parents[1] / "packaging/chart/manifests"
        lab.run(f"""nodeagent controller install --identity-only --yes
            kubectl apply -f {manifests}/crds.yaml -f {manifests}/rbac.yaml; kubectl wait crds --all --for=condition=Established
            token=$(kubectl -n {NAMESPACE} create token {NAMESPACE} --duration 3h); cp $KUBECONFIG own.conf; export KUBECONFIG=own.conf
            kubectl config set-credentials own --token $token; kubectl config set-context --current --user own""")
        count_writes(lab)
        declare(lab, [{"from": "2020-01-01T00:00:00Z", "until": "2999-01-01T00:00:00Z"}])
        with simulated(lab, count), open(lab.dir / "controller.log", "w") as log:
            command = ["env", "KUBECONFIG=own.conf", "nodeagent", "controller", "run", "--listen", "127.0.0.1:10281"]
            process = lab.spawn("outside", *command, stderr=log)
            try:
                yield from named(f"controller of {count}", observe(lab, count, process.pid))
            finally:
                process.kill()
                process.wait()


def observe(lab: Lab, count: int, pid: int) -> dict[str, float]:
    def is_quiet() -> bool:
        before = written(lab, "writes")
        time.sleep(20)
        return written(lab, "writes") == before

    def has_asked_all() -> bool:
        return lab.run("curl -fs 127.0.0.1:10281/metrics").count("\nnodeagent_node_drift{") == count + 1

    wait("it has planned every node", lambda: counts(lab).get("waiting") == count)
    wait("it has asked every node", has_asked_all)
    wait("it has set every condition", is_quiet)
    before = [written(lab, "writes"), written(lab, "leases"), usage(pid)[2]]
    time.sleep(IDLE_SECONDS)
    resident, _, seconds = usage(pid)
    figures = {
        "idle: MiB": resident,
        "idle: writes but to its Lease": written(lab, "writes") - before[0],
        "idle: writes to its Lease": written(lab, "leases") - before[1],
        "idle: % of a core": (seconds - before[2]) / IDLE_SECONDS * 100,
    }
    declare(lab, [])
    wait("it has upgraded a node", lambda: counts(lab).get("done", 0) > 0)
    time.sleep(DRIVING_SECONDS)
    return figures | {"nodes upgraded": counts(lab)["done"], "peak MiB": usage(pid)[1]}
