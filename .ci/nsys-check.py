"""Checks Nsight Systems' SQLite export of examples/nsight.rs: nsys-check.py plain|domain|capture-range FILE"""

import sqlite3
import sys
from collections import Counter, namedtuple

MARK, THREAD_NAME, PUSH_POP, START_END, DOMAIN = 34, 39, 59, 60, 75
Event = namedtuple("Event", "kind name registered start end thread domain colour payload")

mode, export = sys.argv[1:]
rows = sqlite3.connect(export).execute(
    """SELECT eventType, coalesce(text, value), textId IS NOT NULL, start, end, globalTid, domainId, color,
              coalesce(int64Value, uint64Value)
       FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id"""
)
events = [Event(*row) for row in rows]
threads = {event.thread: event.name for event in events if event.kind == THREAD_NAME}
ranges = [event for event in events if event.kind == PUSH_POP]
marks = [event for event in events if event.kind == MARK]
lifetimes = [event for event in events if event.kind == START_END]


def expect(what, found, wanted):
    if found != wanted:
        sys.exit(f"nsys, {mode}: {what}\n  found  {found}\n  wanted {wanted}")


def within(inner, outer):
    return outer.start <= inner.start and (inner.end or inner.start) <= outer.end


def path(event):
    around = [r for r in ranges if r is not event and r.thread == event.thread and within(event, r)]
    return "/".join([threads[event.thread], *(r.name for r in sorted(around, key=lambda r: r.start)), event.name])


if mode == "capture-range":
    expect("ranges", [r.name for r in ranges], ["token"])
    print(f"nsys, {mode}: a span started and ended the capture")
    sys.exit()

expect("ranges left open", [r.name for r in ranges + lifetimes if r.end is None], [])
# `Instrumented` enters its span once more to drop the future.
wanted = {"main/load 4 layers": 1, "main/request": 4, "main/request/token": 3}
for worker in "inference-worker-0", "inference-worker-1":
    wanted |= {f"{worker}/step": 3, f"{worker}/step/attention": 12, f"{worker}/step/mlp": 12}
    wanted |= {f"{worker}/step/step done batch={batch}": 1 for batch in (1, 2, 3)}
expect("names, nesting and counts", dict(Counter(map(path, ranges + marks))), wanted)
expect("lifetimes", [r.name for r in lifetimes], ["request"])
expect("polls within the lifetime", sum(within(r, lifetimes[0]) for r in ranges if r.name == "request"), 4)

domains = {event.domain: event.name for event in events if event.kind == DOMAIN}
spans = [r for r in ranges + lifetimes if r.name != "load 4 layers"]
looks = {(domains.get(event.domain), bool(event.registered), event.colour is not None) for event in spans}
expect("domain, registered, coloured", looks, {("example", True, True) if mode == "domain" else (None, False, False)})
if mode == "domain":
    expect("colours", (len({r.colour for r in spans}), len({(r.name, r.colour) for r in spans})), (5, 5))
    expect("payloads", sorted(r.payload for r in ranges if r.name == "step"), [1, 1, 2, 2, 3, 3])
print(f"nsys, {mode}: {len(ranges)} ranges, {len(marks)} marks and {len(lifetimes)} lifetime are as they should be")
