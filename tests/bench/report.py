"""Samples as Markdown: everything that was measured, then each target with its verdict."""

from collections.abc import Iterator
from statistics import median

Samples = dict[str, list[float]]

# Title, our samples, the baseline's, and the highest ratio that meets the target.
RATIOS = [
    ("cordon to serving, in place", "in-place/nodeagent", "in-place/floor", 1),
    ("cordon to serving, rejoin", "rejoin/nodeagent", "rejoin/floor", 1),
    ("whole command, three workers", "three/nodeagent", "three/ansible", 0.6),
    ("the same with no drain", "no drain/nodeagent", "three/ansible", 0.3),
    ("that, beside a bare script with no drain", "no drain/nodeagent", "no drain/floor", None),
    ("workers out of service, over two minors", "two minors/one rollout", "two minors/two upgrades", 0.6),
    ("patch and reboot, three workers", "patch/nodeagent", "patch/ansible", 0.6),
    ("drain behind a budget", "drain/nodeagent", "drain/kubectl", 0.7),
    ("lost quorum to serving", "restore/nodeagent", "restore/floor", 1.25),
    ("`status --all`", "status --all/nodeagent", "status --all/ansible", 0.05),
    ("local `status`", "status/nodeagent", "status/by hand", 1),
]
# Title, our samples, their unit, and the most that meets the target.
BOUNDS = [
    ("failed requests with no drain", "no drain/nodeagent/failed requests", "", 0),
    ("idle daemon: its own memory", "idle/memory, anonymous", "MiB", 4),
    ("the same after 1,000 operations", "idle/memory, warm, anonymous", "MiB", 4),
    ("idle daemon: processor", "idle/processor", "% of a core", 0.1),
    ("growth over 1,000 more", "idle/growth", "MiB", 0),
    ("stripped static binary", "size", "MB", 30),
    ("API requests for each node", "rollout of 5000/API requests for each node", "", 40),
    ("the command's processor time for each node", "rollout of 5000/processor seconds for each node", "s", 0.066),
    ("preview of 5,000 nodes", "preview of 5000/seconds", "s", 43),
    ("the command's memory, 5,000 nodes", "rollout of 5000/MiB", "MiB", 256),
    ("the controller's memory, 5,000 nodes", "controller of 5000/peak MiB", "MiB", 256),
    ("its writes while idle, but to its Lease", "controller of 5000/idle: writes but to its Lease", "", 0),
    ("largest stored object, 5,000 nodes", "rollout of 5000/largest object, KiB", "KiB", 512),
]
# Ten times the nodes may take ten times as much of each.
LINEAR = ["seconds", "MiB", "API requests"]
# These run again while a tenth of the agents hang, which must not cost a second timeout.
# One is the 5 s that a handshake may take, and for a preview the 2 s of its greeting too.
TIMEOUT_SECONDS = {"status of 1000": 5, "preview of 500": 7, "preview of 5000": 7}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def spread(values: list[float], unit: str = "") -> str:
    middle = f"{number(median(values))} {unit}".strip()
    return middle if len(values) == 1 else f"{middle} ({number(min(values))} to {number(max(values))})"


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def verdict(value: float, most: float) -> str:
    return "met" if value <= most else "missed"


def ratio_row(samples: Samples, title: str, ours: str, theirs: str, most: float | None, baseline: str, unit: str) -> list[str]:
    ratio = median(samples[ours]) / median(samples[theirs])
    limit, result = ("", f"{ratio:.3g}×") if most is None else (f"{most}×", f"{ratio:.3g}×, {verdict(ratio, most)}")
    return [title, spread(samples[ours], unit), f"{baseline}: {spread(samples[theirs], unit)}", limit, result]


def targets(samples: Samples) -> Iterator[list[str]]:
    """A row for each target whose parts were run."""
    for title, ours, theirs, most in RATIOS:
        if ours in samples and theirs in samples:
            yield ratio_row(samples, title, ours, theirs, most, theirs.split("/")[1], "s")
    for title, ours, unit, most in BOUNDS:
        if ours in samples:
            yield [title, spread(samples[ours], unit), "", f"{most} {unit}", verdict(median(samples[ours]), most)]
    for what in LINEAR:
        large, small = f"rollout of 5000/{what}", f"rollout of 500/{what}"
        if large in samples and small in samples:
            yield ratio_row(samples, f"rollout of 5,000: {what}", large, small, 10, "500 nodes", "")
    for command, timeout in TIMEOUT_SECONDS.items():
        if hanging := samples.get(f"{command}, a tenth hanging/seconds"):
            healthy = samples[f"{command}/seconds"]
            extra, most = median(hanging) - median(healthy), 1.5 * timeout
            result = f"{number(extra)} s more, {verdict(extra, most)}"
            yield [f"{command}, a tenth hanging", spread(hanging, "s"), f"none hanging: {spread(healthy, 's')}", f"{most} s more", result]


def render(samples: Samples) -> str:
    everything = [[name, spread(values), str(len(values))] for name, values in samples.items()]
    heading = ["measure", "nodeagent", "baseline", "at most", "result"]
    return f"{table(['sample', 'median (range)', 'runs'], everything)}\n\n{table(heading, list(targets(samples)))}"
