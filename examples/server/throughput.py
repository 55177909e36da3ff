#!/usr/bin/env python3
"""Measures the server's throughput with the GPU layer, scraped every second, as a share of the same run without it."""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import threading
import time


class Server:
    """The server on free loopback ports. It inherits no telemetry setting."""

    def __init__(self, program, *arguments, log=subprocess.DEVNULL, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith(("OTEL_", "TRACING_CUDA_"))}
        command = [program, "--listen=127.0.0.1:0", "--admin-port=0", *arguments]
        self.process = subprocess.Popen(
            command, env=inherited | variables, stdout=subprocess.PIPE, stderr=log, text=True
        )
        self.device = self.process.stdout.readline().strip()
        addresses = re.findall(r"127\.0\.0\.1:\d+", self.process.stdout.readline())
        if not addresses:
            raise SystemExit(f"{program} did not start: run it by hand to see why")
        self.address, self.admin = (*addresses, None)[:2]

    def stop(self):
        self.process.terminate()
        if self.process.wait(30) != 0:
            raise SystemExit(f"the server ended with {self.process.returncode}")


class Load:
    """Clients that each send a request as soon as they have the last one's answer."""

    def __init__(self, server, clients, tokens):
        self.answers = []  # The time, batch and tokens of each.
        self.failures = []
        self.running = True
        arguments = (server.address, json.dumps({"input": "word " * tokens}).encode())
        self.threads = [threading.Thread(target=self.ask, args=arguments, daemon=True) for _ in range(clients)]
        for thread in self.threads:
            thread.start()

    def ask(self, address, body):
        connection = http.client.HTTPConnection(address)
        try:
            while self.running:
                connection.request("POST", "/embed", body, {"content-type": "application/json"})
                answer = json.load(connection.getresponse())
                self.answers.append((time.time(), answer["batch"], answer["tokens"]))
        except (OSError, ValueError) as error:
            self.failures.append(error)
        connection.close()

    def rates(self, start, end):
        """Batches and tokens per second, from the end of the first batch in the window to that of the last."""
        ends, tokens = {}, {}
        for at, batch, count in list(self.answers):
            ends.setdefault(batch, at)
            tokens[batch] = tokens.get(batch, 0) + count
        first, *rest = sorted(batch for batch, at in ends.items() if start <= at <= end)
        seconds = ends[rest[-1]] - ends[first]
        return len(rest) / seconds, sum(tokens[batch] for batch in rest) / seconds

    def stop(self):
        self.running = False
        for thread in self.threads:
            thread.join()
        if self.failures:
            raise SystemExit(f"a request failed: {self.failures[0]!r}")


def wait(server, seconds):
    """Scrapes the server once a second meanwhile, if it has the layer."""
    end = time.time() + seconds
    while (left := end - time.time()) > 0:
        time.sleep(min(left, 1))
        if server.admin:
            connection = http.client.HTTPConnection(server.admin)
            connection.request("GET", "/metrics")
            if b"gpu_span_calls_total" not in connection.getresponse().read():
                raise SystemExit("the page has no calls")
            connection.close()


def measure(options, *arguments):
    server = Server(options.program, "--max-batch=8", *arguments)
    try:
        load = Load(server, clients=24, tokens=128)
        wait(server, options.warm_up)
        start = time.time()
        wait(server, options.seconds)
        end = time.time()
        load.stop()
        return server.device, load.rates(start, end)[1]
    finally:
        server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="a release build of the server")
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--warm-up", type=float, default=2)
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("an error bar needs at least 2 pairs")

    ratios, sides = [], [(), ("--no-layer",)]
    for pair in range(options.pairs):
        # Each side goes first in every other pair, so that a drift favours neither.
        runs = {side: measure(options, *side) for side in sides[:: -1 if pair % 2 else 1]}
        (device, layered), (_, plain) = (runs[side] for side in sides)
        ratios.append(layered / plain)
        print(f"{layered:8.0f} tokens/s with the layer, {plain:8.0f} without: {ratios[-1]:.2%}", flush=True)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"{device}\nThroughput kept: {statistics.mean(ratios):.2%}, standard error {error:.2%}")


if __name__ == "__main__":
    main()
