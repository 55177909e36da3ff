"""Each process of the example is scraped by Prometheus at the layer's own endpoint, in default mode, and pushes OTLP
to VictoriaMetrics, which is down for a while. Both must then give the right answer to every query."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import expected
import grafana
from backends import Prometheus, TraceReceiver, VictoriaMetrics, fetch
from throughput import Load, Server

DASHBOARDS = Path("dashboards").resolve()
DASHBOARD = json.loads((DASHBOARDS / "grafana.json").read_text())
WINDOW = 10  # Seconds that stand for the five minutes of the rules.
TOKEN_MICROS = 1000
# Every series has the label `span_name`, whichever fields the server lists.
CHOSEN = {"job": ".*", "instance": ".*", "span": "mlp", "label": "span_name", "value": ".*"}
CHOSEN |= {"__rate_interval": f"{WINDOW}s", "__range": f"{WINDOW}s"}
RELEASE = "f2fd8d0"
failures, passes = [], 0


def check(what, is_right, found):
    global passes
    passes += bool(is_right)
    if not is_right:
        failures.append(f"{what}: {found}")


def compare(database, what, expression, at, answer, only=lambda key: True):
    """`only` picks the series to judge."""
    found = {}
    for labels, value in database.query(expression, at):
        # Over OTLP, the instance is the exporter's own id, which starts with the rank.
        labels["instance"] = labels.get("instance", "").split("-")[0]
        key = " ".join(filter(None, map(labels.get, ("instance", "span_name", "le", "reason", "kind", "verdict", "state"))))
        check(f"{database.name}, {what}", key not in found, f"two series for {key!r}")
        found[key] = value
    for key in filter(only, found.keys() | answer.keys() - {None}):
        wanted = answer.get(key, answer.get(None))
        wanted = wanted(key) if callable(wanted) else wanted
        is_right = wanted and key in found and wanted[0] <= found[key] <= wanted[1]
        check(f"{database.name}, {what}, {key!r}", is_right, f"found {found.get(key)}, wanted {wanted}")


def check_selectors(database, expression, at):
    """A misspelt name would pass for an alert that is rightly quiet."""
    for selector in re.findall(r"(?<![:\w])gpu_\w+(?:\{.*?\})?", expression):
        check(f"{database.name}, {selector}", database.query(f"last_over_time({selector}[10m])", at), "no series")


def check_dashboard(database, at, answers):
    fill = lambda text: grafana.fill(text, CHOSEN)
    for panel in DASHBOARD["panels"]:
        for target, answer in zip(panel.get("targets", []), answers.get(panel["title"], []), strict=True):
            compare(database, panel["title"], fill(target["expr"]), at, answer)
    counts = {"job": 3, "instance": 6, "span": 6, "value": 6}
    for variable in (it for it in DASHBOARD["templating"]["list"] if it["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", fill(variable["query"])).groups()
        values = {series[label] for series in database.api("series", **{"match[]": selector})}
        check(f"{database.name}, ${variable['name']}", len(values) == counts[variable["name"]], values)


def rule_expressions(prometheus, baseline_age):
    """The rules as Prometheus loaded them, in seconds for hours, with each recorded name replaced by its query."""
    expressions = {}
    for rule in prometheus.api("rules")["groups"][0]["rules"]:
        check(rule["name"], rule["health"] == "ok", rule.get("lastError"))
        query = rule["query"].replace("[5m]", f"[{WINDOW}s]")
        query = query.replace("[6h] offset 1h", f"[2s:1s] offset {baseline_age:.0f}s")
        expressions[rule["name"]] = re.sub(r"[a-z_]+:\w+:\w+", lambda name: f"({expressions[name[0]]})", query)
    return expressions


def check_rules(database, prometheus, before, after, answers):
    for name, expression in rule_expressions(prometheus, after - before).items():
        check_selectors(database, expression, after)
        # These have a series for each set of the server's labels. The value of GpuSpanRegression checks them.
        if name.startswith("job_labels:"):
            check(f"{database.name}, {name}", database.query(expression, after), "no series")
        else:
            compare(database, name, expression, after, answers[name])
    # On a busy machine, gaps can really slow the other spans.
    is_steady = lambda key: not key.endswith(("norm", *expected.GAPS))
    for name, expression in rule_expressions(prometheus, 3).items():
        if name.startswith("Gpu"):
            compare(database, f"{name} while all is well", expression, before, {}, is_steady)


def check_totals(database, loads):
    """Nothing is lost, to the outage or at exit."""
    total = lambda series: f"sum by (instance) (last_over_time({series}[10m]))"
    calls = {name: expected.LAYERS * len({batch for _, batch, _ in load.answers}) for name, load in loads.items()}
    work = {name: sum(tokens for *_, tokens in load.answers) for name, load in loads.items()}
    for series, totals in [('gpu_span_calls_total{span_name="mlp"}', calls), ("gpu_span_work_total", work)]:
        answer = {name: (count, count) for name, count in totals.items()}
        compare(database, series, total(series), time.time(), answer, loads.__contains__)


def check_default_intervals(prometheus, at, folder):
    """Every query has data at the intervals that Grafana picks, also if samples come only once a minute."""
    queries = list(grafana.default_queries(DASHBOARD))
    for title, expression, step in queries:
        found = prometheus.api("query_range", query=expression, start=at - grafana.RANGE, end=at, step=step)
        check(f"{title}, at Grafana's intervals", found["result"], "no data")
    growth = [prometheus.query('{__name__=~"gpu_.*", instance="rank1"}', when) for when in (at - WINDOW, at)]
    outcome = grafana.run_on_minutely_samples(queries, *growth, folder)
    check("the dashboard, on a sample a minute", outcome.returncode == 0, outcome.stdout + outcome.stderr)


def check_released_names(prometheus):
    """Each released metric still has series under its name."""
    source = subprocess.check_output(["git", "show", f"{RELEASE}:src/sink/instruments.rs"], text=True)
    released = re.findall(r'"(gpu\.[a-z_.]+)",\s+"(.*?)"', source)
    check("the released names", len(released) == 12, released)
    names = prometheus.api("label/__name__/values")
    for name, unit in released:
        stem = name.replace(".", "_") + "_seconds" * (unit == "s")
        check(name, any(stem + suffix in names for suffix in ("", "_total", "_bucket")), "no series")


def check_routes(server):
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=fetch(server.admin, "/metrics"), text=True, capture_output=True
    )
    check("promtool check metrics", lint.returncode == 0, lint.stderr)
    status = fetch(server.admin, "/status")
    check("/status", "budget of 1%" in status and status.count("Metrics: exported") == 2, status)
    table = fetch(server.admin, "/profile?steps=2&format=table", b"")
    check("/profile", all(name in table for name in expected.SHARES), table)
    for path, body, names in [("/profile?seconds=0.5&kernels=true", b"", {"mlp", "spin"}), ("/flight", None, {"batch"})]:
        found = {event["name"] for event in json.loads(fetch(server.admin, path, body))["traceEvents"]}
        check(path, names <= found, found)


def check_traces(spans, load):
    """From each request to its batch, and from there to the GPU's spans."""
    named = lambda name: [span for span in spans if span["name"] == name]
    requests, batches = named("request"), {span["trace"]: span["links"] for span in named("batch")}
    check("request spans", len(requests) == len(load.answers), len(requests))
    is_linked = lambda span: any(span["trace"] in batches.get(it, []) for it in span["links"])
    check("links to batches", all(map(is_linked, requests)), f"{sum(map(is_linked, requests))} of {len(requests)}")
    on_gpu = {span["trace"] for span in named("batch (GPU)")}
    check("GPU spans inside batches", {span["trace"] for span in named("mlp (GPU)")} <= on_gpu, "one has no batch")
    check("batches with GPU spans", on_gpu <= batches.keys() and len(on_gpu) > 0.8 * len(batches), len(on_gpu))
    times = sorted(span["time"] for span in named("mlp (GPU)"))
    low, high = expected.near(TOKEN_MICROS / 1e6 * expected.BATCH_TOKENS * expected.SHARES["mlp"] / expected.LAYERS)
    check("a GPU span's time", low < times[len(times) // 2] < high, times[len(times) // 2])


def run(program, folder, cleanup):
    victoria, traces = VictoriaMetrics(folder, DASHBOARDS), TraceReceiver()
    servers, loads, token_times, targets = {}, {}, {}, []

    def start(name, job, token_micros=TOKEN_MICROS, **variables):
        if name.startswith("rank"):
            variables["RANK"] = name.removeprefix("rank")
        else:
            variables["OTEL_RESOURCE_ATTRIBUTES"] = f"service.instance.id={name}"
        servers[name] = server = Server(
            program,
            "--max-batch=4",
            f"--token-micros={token_micros}",
            log=cleanup.enter_context(open(folder / f"{name}.log", "w")),
            OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"http://{victoria.address}/opentelemetry/v1/metrics",
            OTEL_METRIC_EXPORT_INTERVAL="1000",
            OTEL_SERVICE_NAME=job,
            NO_PROXY="127.0.0.1",
            OTEL_BSP_MAX_QUEUE_SIZE="65536",
            RUST_LOG="info",
            # The expected values are those of the simulated driver.
            CUDA_VISIBLE_DEVICES="",
            **variables,
        )
        cleanup.callback(server.process.kill)
        check("the first line", "simulated" in server.device, server.device)
        targets.append({"targets": [server.admin], "labels": {"job": job, "instance": name}})
        token_times[name] = token_micros / 1e6

    def put_under_load(*names):
        loads.update({name: Load(servers[name], clients=20, tokens=expected.BATCH_TOKENS // 4) for name in names})

    def ranks(at):
        live = [name for name in loads if loads[name].running]
        return {name: expected.Rank(token_times[name], *loads[name].rates(at - WINDOW, at)) for name in live}

    cleanup.callback(victoria.stop)
    victoria.start()
    start("rank0", "embed", OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://{traces.address}/v1/traces")
    start("rank1", "embed", TRACING_CUDA_KERNELS="sampled", CUPTI_LIBRARY_PATH="libcuda.so")
    start("rank2", "embed")
    start("rank3", "embed", token_micros=4 * TOKEN_MICROS)
    start("stalled", "stalled", token_micros=4_000_000_000)
    start("silent", "silent")
    prometheus = Prometheus(folder, DASHBOARDS, targets)
    cleanup.callback(prometheus.stop)
    prometheus.start()

    put_under_load("rank0", "rank1", "rank2")
    time.sleep(2)
    victoria.stop()
    time.sleep(4)
    victoria.start()

    # The layer reports a stall after 30 seconds, which sets the pace of the rest.
    Load(servers["stalled"], clients=1, tokens=10)
    stalled_at = time.time()
    time.sleep(WINDOW + 3)
    before = time.time() - 1
    earlier = ranks(before)

    # A deployment replaces one process by a slow one.
    loads["rank2"].stop()
    servers["rank2"].stop()
    servers["silent"].stop()
    put_under_load("rank3")
    after = stalled_at + 34
    time.sleep(max(after + 1 - time.time(), 0))
    later = ranks(after)

    check_routes(servers["rank1"])
    for name in later:
        loads[name].stop()
    time.sleep(3)
    fetch(victoria.address, "/internal/force_flush")
    # Prometheus never scraped the last moments of the process that was stopped.
    check_totals(prometheus, {name: loads[name] for name in later})
    check_totals(victoria, loads)
    for database in (prometheus, victoria):
        check_dashboard(database, after, expected.panels(later, later["rank1"], WINDOW, after - stalled_at))
        check_rules(database, prometheus, before, after, expected.rules(later, earlier))

    check_default_intervals(prometheus, after, folder)
    check_released_names(prometheus)

    servers["rank0"].stop()
    check_traces(list(traces.spans()), loads["rank0"])
    log = (folder / "rank0.log").read_text()
    outage = re.findall("are (?:not )?reaching", log)
    check("the outage in the log", outage == ["are not reaching", "are reaching"], outage)
    check("the log's level", " INFO " in log and "attention" not in log, log[:1000])


def run_sampled(program, folder, cleanup):
    """The batches above are long enough to time nearly every span. These are so short that most are sampled out."""
    token_micros = 100
    server = Server(program, "--max-batch=1", f"--token-micros={token_micros}", CUDA_VISIBLE_DEVICES="", RUST_LOG="warn")
    cleanup.callback(server.process.kill)
    prometheus = Prometheus(folder, DASHBOARDS, [{"targets": [server.admin], "labels": {"instance": "fast"}}])
    cleanup.callback(prometheus.stop)
    prometheus.start()
    load = Load(server, clients=4, tokens=expected.BATCH_TOKENS)
    # Prometheus takes 5 seconds to find a target.
    time.sleep(7 + WINDOW)
    at = time.time() - 1
    rank = expected.Rank(token_micros / 1e6, *load.rates(at - WINDOW, at))
    load.stop()
    answers = expected.sampled_panels(rank)
    for panel in (panel for panel in DASHBOARD["panels"] if panel["title"] in answers):
        for target, answer in zip(panel["targets"], answers[panel["title"]], strict=True):
            compare(prometheus, f"{panel['title']}, sampled", grafana.fill(target["expr"], CHOSEN), at, answer)


for scenario in (run, run_sampled):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        scenario(sys.argv[1], Path(folder), cleanup)
print(*sorted(failures), f"{passes} checks passed, {len(failures)} failed", sep="\n")
sys.exit(bool(failures))
