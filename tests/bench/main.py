"""Measures nodeagent beside its baselines, and prints the tables of docs/benchmarks.md."""

import argparse
import json
import sys
from pathlib import Path

import agent
import controller
import report
import restore
import scale
import upgrades

# Each part's round, and whether it is repeated.
PARTS = {
    "worker": (upgrades.one_worker, True),
    "three": (upgrades.three_workers, True),
    "minors": (upgrades.two_minors, False),
    "patch": (upgrades.patch, True),
    "drain": (upgrades.drain, True),
    "restore": (restore.lost_quorum, True),
    "agent": (agent.costs, False),
    "daemons": (scale.daemons, False),
    "rough": (scale.rough_rollout, False),
    "rollout-500": (lambda _: scale.rollout(500), False),
    "rollout-5000": (lambda _: scale.rollout(5000), False),
    "controller": (lambda _: controller.measure(5000), False),
}
TOOLS = ["floor", "nodeagent", "ansible"]

parser = argparse.ArgumentParser(prog="tests/benchmark", description=__doc__, epilog="Example: tests/benchmark drain --rounds 5")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
parser.add_argument("--rounds", type=int, default=5, help="of worker, three, patch, drain and restore (default: 5)")
parser.add_argument("--only", choices=TOOLS, action="append", help="run no other tool in worker, three and patch; repeatable")
parser.add_argument("--samples", type=Path, help="write every sample to this JSON file (default: target/benchmark.json)")
parser.add_argument("--check", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}; name some of {', '.join(PARTS)}")
if arguments.rounds < 1:
    parser.error("--rounds must be at least 1")
if arguments.check:
    sys.exit()

samples: dict[str, list[float]] = {}
for part in arguments.parts or PARTS:
    measure, is_repeated = PARTS[part]
    for turn in range(arguments.rounds if is_repeated else 1):
        # Each round has another tool first, so that a drift of the machine favours none.
        tools = arguments.only or TOOLS
        tools = tools[turn % len(tools) :] + tools[: turn % len(tools)]
        for name, value in measure(tools):
            samples.setdefault(name, []).append(value)
            print(f"{name}: {value:.3f}", file=sys.stderr)
            if arguments.samples:
                arguments.samples.write_text(json.dumps(samples))
print(report.render(samples))
