"""The time and peak memory of every command and its Python form, cold and warm.

A cold run is a whole process with an empty handful cache; the weights are downloaded and the files may be
in the page cache. A warm command is a second process. A warm Python call is a second call in the first.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from statistics import median
from typing import NamedTuple

from command_cases import CASES, Case
from tables import print_header, print_machine, print_row

EXECUTABLE = Path(sys.executable).with_name("handful")
STARTUP_ROUND_COUNT = 9


class Measurement(NamedTuple):
    seconds: float
    peak_mebibytes: float  # It starts at the parent's peak, so the parent must stay small.
    stdout: str


def measure_process(command: list[str | Path]) -> Measurement:
    """Run `command` to its end, or a server to its first response."""
    start_time, response_time = time.time(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if "serve" in command:
            url = re.search(r"http\S+", process.stdout.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"{url}predict", next(Path("1").iterdir()).read_bytes()).close()
            response_time = time.time()
            process.terminate()
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The command {command} failed with the exit status {os.waitstatus_to_exitcode(status)}.")
    seconds = (response_time or time.time()) - start_time
    return Measurement(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), stdout)


def reset_directories(case: Case, is_cold: bool) -> None:
    for directory in ("out", "cache") if is_cold else ("out",):
        shutil.rmtree(directory, ignore_errors=True)
        Path(directory).mkdir()
    if case.modified_model:
        shutil.copy(case.modified_model, "copy")


def time_command(case: Case, with_warm_run: bool) -> list[str]:
    runs = []
    for is_cold in (True, False) if with_warm_run else (True,):
        reset_directories(case, is_cold)
        runs.append(measure_process([EXECUTABLE, *shlex.split(case.command)]))
    warm_cell = f"{runs[-1].seconds:.2f}" if with_warm_run else ""
    return [f"{runs[0].seconds:.2f}", warm_cell, f"{max(run.peak_mebibytes for run in runs):.0f}"]


def time_python_call(case: Case, with_warm_run: bool) -> list[str]:
    lines = [case.python_setup, case.python_call, "import time", "start_time = time.time()"]
    lines += [case.python_call if with_warm_run else "", "print(time.time() - start_time)"]
    reset_directories(case, is_cold=True)
    run = measure_process([sys.executable, "-c", "\n".join(lines)])
    warm_seconds = float(run.stdout.split()[-1])
    warm_cell = f"{warm_seconds:.2f}" if with_warm_run else ""
    return [f"{run.seconds - warm_seconds:.2f}", warm_cell, f"{run.peak_mebibytes:.0f}"]


def compare_startup_times() -> None:
    """Interleave the commands, since they are short and the machine's speed drifts."""
    commands = {
        "`import torch, timm`": [sys.executable, "-c", "import torch, timm"],
        "`handful --help`": [EXECUTABLE, "--help"],
        "`handful predict`, 1 file": [EXECUTABLE, "predict", "ten", "1"],
        "The same in Python": [sys.executable, "-c", "import handful; handful.load('ten').predict('1')"],
        "`handful predict`, from the ONNX file": [EXECUTABLE, "predict", "ten.onnx", "1"],
    }
    rounds = [
        [measure_process(command).seconds for command in commands.values()]
        for _ in range(STARTUP_ROUND_COUNT)
    ]
    print_header(["Whole process", "Seconds", "Over the import"])
    for index, title in enumerate(commands):
        ratio = median(seconds[index] / seconds[0] for seconds in rounds)
        print_row(title, f"{median(seconds[index] for seconds in rounds):.2f}", f"{ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("practice", type=Path)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("scratch", type=Path, help="A directory for the inputs and models, which are reused.")
    parser.add_argument("--only", default="", help="A regular expression for the cases' titles, or `starts`.")
    parser.add_argument("--quick", action="store_true", help="Run only the cold commands.")
    arguments = parser.parse_args()
    if not (arguments.scratch / "cifar").exists():
        input_script = Path(__file__).with_name("command_inputs.py")
        subprocess.run([sys.executable, input_script, arguments.practice, arguments.scratch], check=True)
        (arguments.scratch / "cifar").symlink_to(arguments.cifar.resolve())
    os.chdir(arguments.scratch)
    os.environ["HANDFUL_CACHE"] = str(Path("cache").resolve())

    print_header(["Seconds", "Command: cold", "Warm", "MiB", "Python: cold", "Warm", "MiB"])
    for case in CASES:
        if re.search(arguments.only, case.title):
            with_warm_run = not (case.is_cold_only or arguments.quick)
            command_cells, python_cells = time_command(case, with_warm_run), ["", "", ""]
            if case.python_call and not arguments.quick:
                python_cells = time_python_call(case, with_warm_run)
            print_row(case.title, *command_cells, *python_cells)
    if re.search(arguments.only, "starts"):
        compare_startup_times()
    print()
    print_machine()


if __name__ == "__main__":
    main()
