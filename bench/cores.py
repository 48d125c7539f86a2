"""Times the standard cases on each vector back end of this CPU, and on all of its cores.

It needs no package. chart.py makes the same tables from the JSON.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from chart import print_cores
from run import run_native

NOT_VECTOR = ("cuda", "reference", "portable")
BATCH_ROWS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the build's bench folder")
    parser.add_argument("--json", type=Path, required=True, help="where the reports go")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    programs = args.programs.resolve()
    names = subprocess.check_output([programs / "nextok-bench", "--backends"], text=True).split()
    backends = [name for name in names if name not in NOT_VECTOR]
    runs = [f"--backend {name} --dtype {dtype}" for name in backends for dtype in ("f32", "bf16")]
    runs += [f"--rows {BATCH_ROWS} --threads {count}" for count in sorted({1, args.threads})]
    reports = [run_native(programs, ["--cases", "standard/", *run.split()]) for run in runs]
    args.json.write_text(json.dumps(reports))
    print()
    print_cores(reports)


if __name__ == "__main__":
    main()
