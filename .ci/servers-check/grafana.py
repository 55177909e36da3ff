"""The dashboard's queries as Grafana sends them when nothing has been set: the last hour, and a 15 s data source."""

import json
import re
import subprocess

RANGE, SCRAPE_INTERVAL = 3600, 15


def fill(text, variables):
    return re.sub(r"\$(\w+)", lambda name: variables[name[1]], text)


def default_queries(dashboard):
    """The title, expression and step of each. A query's own interval takes the place of the data source's."""
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            step = 60 * int(target["interval"].removesuffix("m")) if "interval" in target else SCRAPE_INTERVAL
            variables = dict.fromkeys(["job", "instance", "span", "value"], ".*") | {"label": "model"}
            # Grafana takes the larger of step + interval and 4 * interval, and over an hour the step is the interval.
            variables |= {"__rate_interval": f"{4 * step}s", "__range": f"{RANGE}s"}
            yield panel["title"], fill(target["expr"], variables), step


def run_on_minutely_samples(queries, before, after, folder):
    """Has promtool run the queries on series that grow, each minute, as they did from `before` to `after`.

    A minute is OTLP's default interval and Prometheus's, and waiting for real ones would take too long."""
    name = lambda labels: "{" + ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"
    first = {name(labels): value for labels, value in before}
    series = [
        {"series": name(labels), "values": f"{value:f}+{abs(value - first.get(name(labels), 0)):f}x10"}
        for labels, value in after
    ]
    has_data = [{"labels": "{}", "value": 1}]
    tests = [{"expr": f"group({query})", "eval_time": "9m30s", "exp_samples": has_data} for _, query, _ in queries]
    file = folder / "minutely.json"
    file.write_text(json.dumps({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": tests}]}))
    return subprocess.run(["promtool", "test", "rules", file], text=True, capture_output=True)
