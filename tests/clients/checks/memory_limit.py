"""Runs candle's Llama out of memory, and compares what its log says with the driver's own account."""

import re
import subprocess
from pathlib import Path

from account import TOLERANCE, read_steps, require, require_no_misuse
from server import driver_settings

UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def out_of_memory(folder: Path) -> str:
    account, requests = folder / "account.tsv", folder / "requests"
    requests.write_text("64 4000\n")
    settings = {**driver_settings(account, 0), "CUDA_SIM_HEAD_START_NANOS": "0", "CUDA_SIM_MEMORY_MIB": "600"}
    arguments = ["tracing-cuda-candle", "llama", "--serve", "--batch", "32", "--requests", str(requests)]
    ended = subprocess.run(arguments, env=settings, capture_output=True, text=True, check=False, timeout=300)
    log = ended.stderr
    require(ended.returncode != 0, f"the program did not run out of memory:\n{log}")
    require_no_misuse(account)
    require(log.count('a GPU allocation failed in "decode/block/attn') == 1, f"the log does not name the span:\n{log}")

    rows = [row for step in read_steps(account) for row in step]
    results = []
    # The decode steps keep nothing but the cache. The account has the failed one after it has freed its temporaries.
    for name, path, line in [("weights", "load", r"  load$"), ("cache", "decode", r"  decode\S*, growing")]:
        shown = re.search(rf"(?m)^ +([\d.]+) (\wiB){line}", log)
        require(shown, f"the log does not say what holds the {name}:\n{log}")
        assert shown
        kept = sum(int(row["kept_bytes"]) for row in rows if f"{row['path']}/".startswith(f"{path}/"))
        error = float(shown[1]) * UNITS[shown[2]] / kept - 1
        require(abs(error) <= TOLERANCE, f"the driver has {kept} bytes for the {name}:\n{log}")
        results.append(f"{name} {error:+.1%}")
    return "the log names the span; " + ", ".join(results)
