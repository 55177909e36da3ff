"""Runs real candle on the simulated driver, and checks what a user would see against the driver's own account.

usage: candle.py [CHECK...]

.ci/candle builds the programs, and puts them and the driver where this script finds them.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from account import (
    Mismatch,
    Totals,
    add_up,
    by_name,
    command,
    read_steps,
    read_table,
    report,
    require,
    require_close,
    require_equal,
    require_every_kernel,
    require_no_misuse,
)
from memory_limit import out_of_memory
from server import Server, driver_settings, serving, wait_until

# The tokens of each prompt and of its answer.
REQUESTS = {
    "llama": [(24, 6), (9, 8), (70, 4), (33, 6), (51, 7), (12, 9), (40, 5), (18, 7)],
    "minilm": [(8 + n * 37 % 90, 0) for n in range(32)],
}
THREE_STEPS = {"llama": [(40, 2)], "minilm": [(40, 0), (9, 0), (70, 0)]}
# How long a wave of blocks takes where elapsed time is compared. It is far longer than a launch takes the host.
WAVE_MICROS = {"llama": 250, "minilm": 1000}
LAYERS = {"llama": ["linear", "attn", "rms-norm", "mlp"], "minilm": ["linear", "self-attn", "layer-norm", "softmax"]}


def record(folder: Path, model: str, option: str) -> tuple[Path, Totals]:
    """Records three steps. Gives the profile, and the driver's account of the same steps."""
    account, profile = folder / f"{option}.tsv", folder / f"{option}.json"
    arguments = ["tracing-cuda-candle", model, f"--{option}", "--steps", "3", "--trace", str(profile)]
    subprocess.run(arguments, env=driver_settings(account, 10), stdout=subprocess.DEVNULL, check=True, timeout=120)
    require_no_misuse(account)
    return profile, add_up(read_steps(account)[-3:])


def kernels_and_graph(model: str, folder: Path) -> str:
    eager_profile, eager = record(folder, model, "kernels")
    graph_profile, replayed = record(folder, model, "graph")
    # A replay enters no span. The layer shows the calls of the capture, which are those of an eager step.
    replayed.calls = eager.calls
    return f"{require_every_kernel(eager_profile, eager)}; by graph, {require_every_kernel(graph_profile, replayed)}"


def watch(server: Server, requests: list[tuple[int, int]]) -> str:
    """Sends the requests, and gives a screen of `top` from meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        server.ask(*requests[0])
        screen = pool.submit(command, "top", server.address, "--flat", "--once", "--interval", "5")
        for request in requests[1:]:
            server.ask(*request)
        return screen.result()


def shares_in(screen: str) -> dict[str, float]:
    """The rows of `top` that show a share of the GPU's time."""
    rows = re.findall(r"(?m)^[^\w\n]*([\w/-]+) +([\d.]+)%", screen)
    shares: dict[str, float] = {}
    for path, share in rows:
        name = path.rpartition("/")[2]
        shares[name] = shares.get(name, 0) + float(share)
    return shares


def pull(server: Server, model: str, query: str, profile: Path) -> Totals:
    """Saves a profile of three steps, and gives the driver's account of them."""
    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(server.fetch, f"/profile?{query}", "POST")
        ready = r"(?s)on, recording.*CUPTI: on" if "kernels" in query else "on, recording"
        wait_until("the recording starts", lambda: pulled.done() or re.search(ready, server.fetch("/status")))
        for request in THREE_STEPS[model]:
            server.ask(*request)
        profile.write_text(pulled.result())
    return add_up(read_steps(server.account)[-3:])


def default_mode(model: str, folder: Path) -> str:
    with serving(folder, [model], WAVE_MICROS[model]) as server:
        screen = watch(server, REQUESTS[model])
        shares = shares_in(screen)
        require(all(shares.get(name, 0) > 0 for name in LAYERS[model]), f"`top` lacks a layer:\n{screen}")
        require_equal("the largest span in `top`", max(shares, key=lambda name: shares[name]), "linear")

        truth = add_up(read_steps(server.account))
        wait_until("the page has every step", lambda: is_settled(server, truth))
        require_equal("calls", server.metric("gpu_span_calls_total"), by_name(truth.calls))
        found, wanted = server.metric("gpu_span_time_seconds_total", scale=1e9), by_name(truth.gpu_ns)
        # While the weights load, the GPU mostly waits for the host.
        del found["load"], wanted["load"]
        results = [require_close("sums", found, wanted)]

        profile = folder / "pulled.json"
        truth = pull(server, model, "steps=3", profile)
        require_equal("calls in the pulled profile", read_table(profile, "gpu_self_ns").calls, truth.calls)
        times = by_name(truth.gpu_ns)
        summary = Counter({span["name"]: span["ns"] for span in report("summary", profile)["spans"]})
        require_equal("the summary's first span", summary.most_common(1)[0][0], times.most_common(1)[0][0])
        results.append(require_close("summary", summary, Counter({name: times[name] for name in summary})))

        truth = pull(server, model, "steps=3&kernels=true", profile)
        results.append(require_every_kernel(profile, truth))
        require_equal("the log", server.log.read_text(), "")
        return "; ".join(results)


def is_settled(server: Server, truth: Totals) -> bool:
    """Whether the worker has caught up with the steps that have ended."""
    has_all_calls = server.metric("gpu_span_calls_total").total() >= truth.calls.total()
    return has_all_calls and "gpu_layer_pending 0" in server.fetch("/metrics").splitlines()


def wrong_stream(folder: Path) -> str:
    """With a bind to another stream than candle's, nothing shows a span's time, and everything shows the cause."""
    with serving(folder, ["llama", "--wrong-stream"], 50) as server:
        screen = watch(server, REQUESTS["llama"])
        require_equal("the problem's gauge", server.metric("gpu_layer_problems", "kind")["wrong_stream"], 1)
        times = server.metric("gpu_span_time_seconds_total", scale=1e9)
        require_equal("the times on the page", +times, Counter())
        require(not any(shares_in(screen).values()), f"`top` shows times:\n{screen}")
        for place, text in {"`top`": screen, "the log": server.log.read_text()}.items():
            require("Nothing runs on a bound stream" in text, f"{place} does not give the cause:\n{text}")
        return "no times, and the cause in `top`, the log and the metrics"


CHECKS: dict[str, Callable[[Path], str]] = {
    "llama": partial(default_mode, "llama"),
    "minilm": partial(default_mode, "minilm"),
    "llama-kernels": partial(kernels_and_graph, "llama"),
    "minilm-kernels": partial(kernels_and_graph, "minilm"),
    "out-of-memory": out_of_memory,
    "wrong-stream": wrong_stream,
}


def run(name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(f"candle, {name}: {CHECKS[name](Path(folder))}")
        except Mismatch as mismatch:
            print(f"candle, {name}, FAILED: {mismatch}")
            return False
    return True


if __name__ == "__main__":
    names = sys.argv[1:] or list(CHECKS)
    if not CHECKS.keys() >= set(names):
        sys.exit(f"The checks are: {', '.join(CHECKS)}")
    # The programs mostly sleep while the simulated GPU works, so they can all run at once.
    with ThreadPoolExecutor(len(names)) as threads:
        sys.exit(0 if all(list(threads.map(run, names))) else 1)
