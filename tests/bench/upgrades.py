"""Upgrades and drains beside their baselines. Each function is one round, and yields its samples."""

import json
from collections.abc import Iterator
from datetime import datetime

from lab import HERE, NEW, OLD, Lab, fresh

Sample = tuple[str, float]


def steps(prefix: str, progress: dict) -> Iterator[Sample]:
    for step in progress["steps"]:
        took = datetime.fromisoformat(step["ended"]) - datetime.fromisoformat(step["started"])
        yield f"{prefix}/{step['id']}", took.total_seconds()


def profile(lab: Lab, name: str) -> Iterator[Sample]:
    """How long each step of the driver took, and each step of the operations that it ran on the node."""
    for node in json.loads((lab.dir / "report.json").read_text())["nodes"]:
        yield from steps(f"profile/{name}", node["report"])
        for step in node["report"]["steps"]:
            if operation := (step.get("output") or {}).get("operation"):
                shown = json.loads(lab.run(f"nodeagent operations show {operation} {node['node']} -o json"))
                yield from steps(f"profile/{name}/{step['id']}", shown["nodes"][0]["operation"])


def command(lab: Lab, tool: str, nodes: list[str], strategy: str) -> str:
    if tool == "ansible":
        return lab.playbook("upgrade", f"nodes={','.join(nodes)} version={NEW} strategy={strategy}")
    if tool == "floor":
        return f"{HERE}/baselines/floor {nodes[0]} {NEW} {strategy}"
    return f"nodeagent upgrade {' '.join(nodes)} --to {NEW} --strategy {strategy} --yes -o json >report.json"


def one_worker(tools: list[str]) -> Iterator[Sample]:
    for strategy in ["in-place", "rejoin"]:
        for tool in tools:
            with fresh(w1=OLD, w2=NEW) as lab:
                # The judge exits 1 for a loss, which the playbook's rejoin always has.
                judged = lab.call("outside", "judge", "w1", NEW, "sh", "-c", command(lab, tool, ["w1"], strategy), codes=(0, 1))
                verdict = json.loads(judged or "{}")
                if not verdict.get("out_of_service_s") or {"success", "version"} & set(verdict["lost"]):
                    raise RuntimeError(f"{tool} did not upgrade the node: {verdict}")
                yield f"{strategy}/{tool}", verdict["out_of_service_s"]
                yield f"{strategy}/{tool}/command", verdict["command_s"]
                yield f"{strategy}/{tool}/pods moved", verdict["web_pods_moved"]
                yield from ((f"{strategy}/{tool}/lost {what}", 1) for what in verdict["lost"])
                if tool == "nodeagent":
                    yield from profile(lab, strategy)


def one_at_a_time(lab: Lab, part: str, tool: str, command: str, cordons: int = 1) -> Iterator[Sample]:
    """Times a whole command under steady requests."""
    timed = f"TIMEFORMAT=%R; {{ time {command} 2>&3; }} 3>&2 2>seconds && touch succeeded"
    traffic = json.loads(lab.call("outside", "steady", "bash", "-c", timed, codes=(0, 1)))
    if not (lab.dir / "succeeded").exists() or traffic["most_at_once"] != cordons:
        raise RuntimeError(f"{tool} failed, or did not take one node at a time: {traffic}")
    yield f"{part}/{tool}", float((lab.dir / "seconds").read_text())
    yield f"{part}/{tool}/failed requests", traffic["failed"]
    if tool == "nodeagent":
        yield from profile(lab, part)


def check_all_run(lab: Lab, tool: str, version: str) -> None:
    versions = lab.run("kubectl get nodes -o jsonpath='{.items[*].status.nodeInfo.kubeletVersion}'").split()
    if set(versions) != {f"v{version}"}:
        raise RuntimeError(f"{tool} did not upgrade every node: {versions}")


def three_workers(tools: list[str]) -> Iterator[Sample]:
    workers = ["w1", "w2", "w3"]
    undrained = {
        "nodeagent": f"nodeagent upgrade {' '.join(workers)} --to {NEW} --no-drain --yes -o json >report.json",
        "floor": f"{HERE}/baselines/restart {NEW} {' '.join(workers)}",
    }
    for tool in tools:
        if tool != "floor":
            with fresh(w1=OLD, w2=OLD, w3=OLD) as lab:
                yield from one_at_a_time(lab, "three", tool, command(lab, tool, workers, "in-place"))
                check_all_run(lab, tool, NEW)
        if tool in undrained:
            with fresh(w1=OLD, w2=OLD, w3=OLD) as lab:
                yield from one_at_a_time(lab, "no drain", tool, undrained[tool], cordons=0)
                check_all_run(lab, tool, NEW)


def two_minors(tools: list[str]) -> Iterator[Sample]:
    """The workers' seconds out of service, in one rollout and in two. The cluster keeps etcd 3.5, as docs/control-planes.md says."""
    ways = {"one rollout": ["1.34.3 --strategy auto"], "two upgrades": ["1.33.4", "1.34.3"]}
    for way in sorted(ways, reverse=tools[0] == "nodeagent"):
        with fresh(w1=NEW, w2=NEW) as lab:
            lab.run(r"""kubectl -n kube-system get configmap kubeadm-config -o yaml |
                sed 's/^\( *\)dataDir: .*/&\n\1imageTag: 3.5.26-0/' | kubectl replace -f -""")
            script = " && ".join(f"nodeagent upgrade --all --to {to} --yes -o json >{at}.json" for at, to in enumerate(ways[way]))
            traffic = json.loads(lab.call("outside", "steady", "bash", "-c", script, codes=(0, 1)))
            check_all_run(lab, way, "1.34.3")
            nodes = [node for at in range(len(ways[way])) for node in json.loads((lab.dir / f"{at}.json").read_text())["nodes"]]
            yield f"two minors/{way}", sum(node["report"]["cordoned_seconds"] for node in nodes if node["node"] != "cp")
            yield f"two minors/{way}/failed requests", traffic["failed"]


def patch(tools: list[str]) -> Iterator[Sample]:
    """Both tools install every update that is not held, and one of those asks for a reboot."""
    for tool in (tool for tool in tools if tool != "floor"):
        with fresh(w1=NEW, w2=NEW, w3=NEW) as lab:
            lab.run("lab updates install w1 w2 w3; lab updates offer later w1 w2 w3; lab updates offer core w1 w2 w3")
            ours = "nodeagent os patch w1 w2 w3 --all-updates --yes -o json >report.json"
            yield from one_at_a_time(lab, "patch", tool, ours if tool == "nodeagent" else lab.playbook("patch", "nodes=w1,w2,w3"))
            for node in ["w1", "w2", "w3"]:
                lab.on(node, "grep -x 2 /usr/share/lab-core/version; test ! -e /run/reboot-required")


def drain(tools: list[str]) -> Iterator[Sample]:
    """Three pods of one Deployment, of which one may be down at a time."""
    commands = {"nodeagent": "nodeagent drain w1 --ignore-daemonsets --yes", "kubectl": "kubectl drain w1 --ignore-daemonsets"}
    with fresh(w1=NEW, w2=NEW) as lab:
        for tool in sorted(commands, reverse=tools[0] == "nodeagent"):
            lab.run(f"""kubectl uncordon w1; kubectl cordon w2
                sed 's/replicas: 4/replicas: 3/; /tolerations/d' {HERE}/../lab/files/workload.yaml | kubectl create -f -
                kubectl rollout status deploy/web; kubectl uncordon w2
                kubectl wait pdb/web --for=jsonpath={{.status.disruptionsAllowed}}=1""")
            yield f"drain/{tool}", float(lab.run(f"TIMEFORMAT=%R; {{ time {commands[tool]} >/dev/null 2>&1; }} 2>&1"))
            if lab.run("kubectl get pods --field-selector spec.nodeName=w1 -o name"):
                raise RuntimeError(f"{tool} left pods on the node")
            lab.run("kubectl delete deploy,pdb,service web --cascade=foreground")
