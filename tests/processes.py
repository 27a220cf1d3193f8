"""The real command in its own process, under limits that the kernel enforces."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[1]
_IMPORT_PATH = os.pathsep.join([str(_ROOT / "src"), str(_ROOT / "tests")])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Needs Linux's process limits.")
# A background job's children would ignore Ctrl-C.
_MAIN = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from handful.cli.main import main; main()
"""


def limit_file_size(size):
    """Return Python code after which a write that takes a file past `size` bytes fails."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))\n"


def kill_at_file_size(size):
    """Return Python code after which the kernel kills a process that writes past `size` bytes."""
    return limit_file_size(size) + (
        "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    )


def limit_resources(pid, extra_bytes, extra_seconds):
    """Limit a process's memory and processor time to a little more than it has used."""
    import psutil

    process = psutil.Process(pid)
    memory, seconds = (
        process.memory_info().data + extra_bytes,
        int(sum(process.cpu_times()[:2])) + extra_seconds,
    )
    resource.prlimit(pid, resource.RLIMIT_DATA, (memory, memory))
    resource.prlimit(pid, resource.RLIMIT_CPU, (seconds, seconds))


def start_process(*arguments, setup_code="", env=(), obey_permissions=False, **streams):
    """`setup_code` is Python to run first. Output is buffered, as it is for users."""
    command = [sys.executable, "-B", "-c", f"{setup_code}\n{_MAIN}"]
    if obey_permissions and os.geteuid() == 0:
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    environment = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONPATH": _IMPORT_PATH} | dict(env)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([*command, *map(str, arguments)], env=environment, text=True, **streams)


def wait_for_process(process):
    """Return the exit status, standard output and standard error."""
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    assert "Traceback" not in (stderr or "")
    assert "Exception ignored" not in (stderr or "")
    return process.returncode, stdout, stderr


def run_command(*arguments, **options):
    return wait_for_process(start_process(*arguments, **options))
