"""The servers that receive the example's telemetry, all on loopback."""

import http.server
import itertools
import json
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request

FIXED_SIZES = {1: 8, 5: 4}  # By protobuf wire type.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(address, path, body=None):
    with DIRECT.open(f"http://{address}{path}", body, timeout=30) as response:
        return response.read().decode()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Database:
    def __init__(self, folder, *command):
        self.name, self.command, self.log = command[0], command, folder / f"{command[0]}.log"
        self.process = None

    def start(self):
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        deadline = time.time() + 60
        while True:
            time.sleep(0.2)
            if self.process.poll() is not None or time.time() > deadline:
                raise SystemExit(f"{self.name} did not start:\n{self.log.read_text()}")
            try:
                return fetch(self.address, "/-/ready")
            except OSError:
                pass

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def api(self, path, **form):
        body = urllib.parse.urlencode(form, doseq=True).encode() if form else None
        return json.loads(fetch(self.address, f"/api/v1/{path}", body))["data"]

    def query(self, expression, at):
        # VictoriaMetrics looks back one step for a series' last sample.
        result = self.api("query", query=expression, time=at, step="4s", nocache=1)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]


class Prometheus(Database):
    def __init__(self, folder, dashboards, targets):
        self.address = free_address()
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "5s"},
            "rule_files": [str(dashboards / "rules.yml")],
            "scrape_configs": [{"job_name": "example", "static_configs": targets}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        super().__init__(
            folder,
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/prometheus",
            f"--web.listen-address={self.address}",
        )


class VictoriaMetrics(Database):
    def __init__(self, folder, dashboards):
        self.address = free_address()
        super().__init__(
            folder,
            "victoria-metrics",
            f"-httpListenAddr={self.address}",
            f"-storageDataPath={folder}/victoria",
            "-opentelemetry.usePrometheusNaming",
            f"-relabelConfig={dashboards}/victoria-metrics.yml",
            "-search.latencyOffset=1ms",
        )


class TraceReceiver(http.server.ThreadingHTTPServer):
    """Keeps the spans that it is sent over OTLP. Debian has no trace store to do that."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), TraceHandler)
        self.address, self.requests = f"127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def spans(self):
        messages = self.requests
        for number in (1, 2, 2):  # resource_spans, scope_spans, spans
            messages = [inner for message in messages for inner in fields(message).get(number, [])]
        for span in map(fields, messages):
            start, end = (int.from_bytes(span[number][0], "little") for number in (7, 8))
            links = [fields(link)[1][0] for link in span.get(13, [])]
            yield dict(trace=span[1][0], name=span[5][0].decode(), time=(end - start) / 1e9, links=links)


class TraceHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def fields(message):
    """A protobuf message's fields, as lists of bytes by number. Varints are left out."""
    found, rest = {}, iter(message)

    def varint():
        value = shift = 0
        for byte in rest:
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while tag := varint():
        size = FIXED_SIZES.get(tag & 7) or varint()
        if tag & 7:
            found.setdefault(tag >> 3, []).append(bytes(itertools.islice(rest, size)))
    return found
