"""Samples as Markdown: each target with its verdict, then everything else that was measured."""

from statistics import median

Samples = dict[str, list[float]]

# Title, our samples, the baseline's, and the highest ratio that meets the target.
RATIOS = [
    ("cordon to serving, in place", "in-place/nodeagent", "in-place/floor", 1.15),
    ("cordon to serving, rejoin", "rejoin/nodeagent", "rejoin/floor", 1.15),
    ("whole command, three workers", "three/nodeagent", "three/ansible", 0.6),
    ("drain behind a budget", "drain/nodeagent", "drain/kubectl", 0.7),
    ("`status --all`", "status --all/nodeagent", "status --all/ansible", 0.05),
    ("local `status`", "status/nodeagent", "status/by hand", 1),
]
# Title, our samples, their unit, and the most that meets the target.
BOUNDS = [
    ("idle daemon: resident", "idle/memory", "MiB", 15),
    ("idle daemon: processor", "idle/processor", "% of a core", 0.1),
    ("growth over 1,000 operations", "idle/growth", "MiB", 0),
    ("stripped static binary", "size", "MB", 25),
    ("the command's memory, 5,000 nodes", "rollout of 5000/MiB", "MiB", 256),
]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def spread(values: list[float], unit: str = "") -> str:
    middle = f"{number(median(values))} {unit}".strip()
    return middle if len(values) == 1 else f"{middle} ({number(min(values))} to {number(max(values))})"


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def render(samples: Samples) -> str:
    rows = []
    for title, ours, theirs, most in RATIOS:
        if ours in samples and theirs in samples:
            ratio = median(samples[ours]) / median(samples[theirs])
            baseline = f"{theirs.split('/')[1]}: {spread(samples[theirs], 's')}"
            rows.append([title, spread(samples[ours], "s"), baseline, f"{most}×", f"{ratio:.3g}×, {'met' if ratio <= most else 'missed'}"])
    for title, ours, unit, most in BOUNDS:
        if ours in samples:
            rows.append([title, spread(samples[ours], unit), "", f"{most} {unit}", "met" if median(samples[ours]) <= most else "missed"])
    everything = [[name, spread(values), str(len(values))] for name, values in samples.items()]
    tables = [table(["sample", "median (range)", "runs"], everything), table(["measure", "nodeagent", "baseline", "at most", "result"], rows)]
    return "\n\n".join(tables)
