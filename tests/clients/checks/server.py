"""examples/candle with --serve, as a user would reach it."""

import os
import re
import subprocess
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from account import require, require_equal, require_no_misuse

PATIENCE_SECONDS = 60


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        require(time.monotonic() < deadline, f"gave up waiting until {what}")
        time.sleep(0.05)


def driver_settings(account: Path, wave_micros: int) -> dict[str, str]:
    """The head start keeps the GPU from waiting for a busy host, so elapsed time is the time of the work that ran."""
    return {
        **os.environ,
        "CUDA_SIM_ACCOUNT": str(account),
        "CUDA_SIM_COSTS": "1",
        "CUDA_SIM_HEAD_START_NANOS": "100000000",
        "CUDA_SIM_WAVE_NANOS": str(wave_micros * 1000),
    }


@dataclass
class Server:
    address: str
    account: Path
    log: Path
    requests: IO[str]
    replies: IO[str]

    def ask(self, prompt_tokens: int, new_tokens: int) -> None:
        request = f"{prompt_tokens} {new_tokens}\n"
        self.requests.write(request)
        self.requests.flush()
        require(f"answered {request}" in self.replies, f"the server ended:\n{self.log.read_text()}")

    def fetch(self, path: str, method: str = "GET") -> str:
        request = urllib.request.Request(self.address + path, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            text: str = response.read().decode()
            return text

    def metric(self, name: str, label: str = "span_name", scale: float = 1) -> Counter[str]:
        """A series of the Prometheus page, summed by one label."""
        sums: Counter[str] = Counter()
        for key, value in re.findall(rf'(?m)^{name}{{(?:.*,)?{label}="([^"]*)".*}} (\S+)$', self.fetch("/metrics")):
            sums[key] += round(float(value) * scale)
        return sums


@contextmanager
def serving(folder: Path, arguments: list[str], wave_micros: int) -> Iterator[Server]:
    """Starts a server. At the end, it has to exit by itself, having never misused the driver."""
    account, log = folder / "account.tsv", folder / "log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            ["tracing-cuda-candle", *arguments, "--serve", "--requests", "/dev/stdin"],
            env={**driver_settings(account, wave_micros), "TRACING_CUDA_LISTEN": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
    try:
        assert process.stdin and process.stdout
        address = next((line.split()[1] for line in process.stdout if line.startswith("Endpoints: ")), "")
        require(address, f"the server did not start:\n{log.read_text()}")
        yield Server(address, account, log, process.stdin, process.stdout)
        process.stdin.close()
        require_equal("the server's exit code", process.wait(PATIENCE_SECONDS), 0)
        require_no_misuse(account)
    finally:
        process.kill()
        process.wait()
