"""The listening socket, and the server's lifetime."""

import signal
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from handful._utils.parallel import partition_cores
from handful.errors import HandfulError, require_extra
from handful.serve.workspace import Workspace

with require_extra("serve"):
    import python_multipart  # noqa: F401  Starlette would import it only at the first upload.
    import uvicorn

    from handful.serve.app import create_app
    from handful.serve.middleware import SecurityMiddleware, is_loopback

_SHUTDOWN_TIMEOUT_SECONDS = 10


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise HandfulError(
            f"Cannot listen on {host}, port {port}: {reason}. Try another `port` or `host`."
        ) from error
    # Connections inherit it. Without it, each response's body follows its header by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(
    workspace: Workspace,
    listener: socket.socket,
    allowed_hosts: Sequence[str],
    print_message: Callable[[str], None],
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP, then return, so that the caller can save the workspace."""
    address, port = listener.getsockname()[:2]
    is_public, url_host = not is_loopback(address), f"[{address}]" if ":" in address else address
    with (
        partition_cores() as (worker_count, initialize_worker),
        ThreadPoolExecutor(worker_count, initializer=initialize_worker) as executor,
    ):
        config = uvicorn.Config(
            SecurityMiddleware(create_app(workspace, executor), allowed_hosts, is_public),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        for signal_number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print_message(f"Open http://{url_host}:{port}/ in a browser. Ctrl-C stops it.")
            if is_public:
                print_message(
                    "There is no password: whoever reaches it can use, change and download the model."
                )
            uvicorn.Server(config).run([listener])
