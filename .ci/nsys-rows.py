"""Checks the rows that the command made of a recording of examples/nsight.rs: nsys-rows.py ROWS.json"""

import json
import sys
from pathlib import Path

# The outer `request` is the span's lifetime, and those inside it are its polls.
WANTED: dict[str, int] = {
    "load 4 layers": 1,
    "step": 6,
    "step/attention": 24,
    "step/mlp": 24,
    "request": 1,
    "request/request": 4,
    "request/request/token": 3,
}

table = json.loads(Path(sys.argv[1]).read_text())
found: dict[str, int] = {row["path"]: row["calls"] for row in table["rows"]}
if found != WANTED or table["caveats"]:
    sys.exit(f"the command misread the recording\n  found  {found} {table['caveats']}\n  wanted {WANTED}")
print(f"nsys: the command read {sum(found.values())} ranges with the right names, nesting and counts")
