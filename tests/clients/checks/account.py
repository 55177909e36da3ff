"""The simulated driver's own account of what ran, and the comparison of the layer's reports with it.

tests/sim/src/lib.rs describes the account's file.
"""

import csv
import json
import subprocess
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOLERANCE = 0.05
# A span with less than this share of the time has to be right only to within SMALL_SPAN_TOLERANCE of the total.
SMALL_SHARE = 0.01
SMALL_SPAN_TOLERANCE = 0.0025


class Mismatch(Exception):
    """What a user would see is not what the driver ran."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Mismatch(problem)


def require_equal(what: str, found: object, wanted: object) -> None:
    require(found == wanted, f"{what}\n  found  {found}\n  wanted {wanted}")


@dataclass
class Totals:
    """By call path, without children. `launches` are kernels, copies and fills."""

    calls: Counter[str]
    launches: Counter[str]
    gpu_ns: Counter[str]


Step = list[dict[str, str]]


def read_steps(file: Path) -> list[Step]:
    """The rows of each outermost span that has ended."""
    steps = defaultdict(list)
    for row in csv.DictReader(file.read_text().splitlines(), delimiter="\t"):
        if row["path"]:
            steps[row["step"]].append(row)
    return list(steps.values())


def add_up(steps: list[Step]) -> Totals:
    totals = Totals(Counter(), Counter(), Counter())
    for row in (row for step in steps for row in step):
        totals.calls[row["path"]] += int(row["calls"])
        totals.launches[row["path"]] += int(row["kernels"]) + int(row["copies"]) + int(row["fills"])
        totals.gpu_ns[row["path"]] += int(row["gpu_ns"])
    return totals


def by_name(by_path: Counter[str]) -> Counter[str]:
    names: Counter[str] = Counter()
    for path, value in by_path.items():
        names[path.rpartition("/")[2]] += value
    return names


def require_no_misuse(file: Path) -> None:
    require_equal("the driver's last line", file.read_text().splitlines()[-1], "# misuses=0 ruined_captures=0")


def require_close(what: str, found_ns: Counter[str], true_ns: Counter[str]) -> str:
    """Compares the times of spans, and gives a line on the worst one."""
    total = true_ns.total()
    require(total > 0, f"{what}: the driver ran nothing")
    errors = {"all spans": found_ns.total() / total - 1}
    wrong = [] if abs(errors["all spans"]) <= TOLERANCE else ["all spans"]
    for name in sorted(found_ns.keys() | true_ns.keys()):
        excess = found_ns[name] - true_ns[name]
        is_small = true_ns[name] < SMALL_SHARE * total
        if not is_small:
            errors[name] = excess / true_ns[name]
        if abs(excess) > (SMALL_SPAN_TOLERANCE * total if is_small else TOLERANCE * true_ns[name]):
            wrong.append(name)
    rows = [f"  {name:12}{found_ns[name] / 1e6:10.1f}{ns / 1e6:10.1f}" for name, ns in true_ns.most_common()]
    require(not wrong, "\n".join([f"wrong {what} for {', '.join(wrong)}. Shown and true milliseconds:", *rows]))
    worst = max(errors, key=lambda name: abs(errors[name]))
    return f"{what} within {abs(errors[worst]):.1%} ({worst})"


def command(*arguments: str | Path) -> str:
    """What the command `tracing-cuda` prints."""
    return subprocess.check_output(["tracing-cuda", *arguments], text=True, timeout=120)


def report(*arguments: str | Path) -> dict[str, Any]:
    return dict(json.loads(command(*arguments, "--format", "json")))


def read_table(profile: Path, column: str) -> Totals:
    """What `tracing-cuda table` shows, with the time from `column`."""
    totals = Totals(Counter(), Counter(), Counter())
    for row in report("table", profile, "--by", "path")["rows"]:
        if row["is_kernel"]:
            totals.launches[row["path"].removesuffix("/" + row["name"])] += row["calls"]
        else:
            totals.calls[row["path"]] += row["calls"]
            totals.gpu_ns[row["path"]] += row[column] or 0
    return totals


def require_every_kernel(profile: Path, truth: Totals) -> str:
    """Each kernel must be under its span, and its time right to the nanosecond, in the table and in the summary."""
    table = read_table(profile, "kernel_self_ns")
    require(truth.launches.total() > 0, "the driver ran nothing")
    require_equal("calls by path", table.calls, truth.calls)
    require_equal("launches by path", table.launches, truth.launches)
    require_equal("kernel time by path", table.gpu_ns, truth.gpu_ns)

    summary = report("summary", profile)
    times, calls = by_name(truth.gpu_ns), by_name(truth.calls)
    require_equal("the summary's busy time", summary["busy_ns"], times.total())
    require_equal("the summary's first span", summary["spans"][0]["name"], times.most_common(1)[0][0])
    for span in summary["spans"]:
        name = span["name"]
        require_equal(f"the summary's {name}", (span["ns"], span["count"]), (times[name], calls[name]))
    return f"{truth.launches.total()} launches under their spans"
