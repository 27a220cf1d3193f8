"""A run's metrics: as JSON lines, for TensorBoard, and for accelerate's trackers."""

import json
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from handful._utils.file_kinds import TRAINING_LOG
from handful._utils.filesystem import open_atomic_writer, wrap_write_errors
from handful.errors import HandfulError, format_suggestion
from handful.schema import TrainingProgress
from handful.training.callbacks import Callback, TrainingState

_LOG_INTERVAL = 10
_PROJECT_NAME = "handful"


class RunLog:
    """Writes on the calling thread. On a full disk, SummaryWriter's own thread would print a traceback."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "log.jsonl"
        self._event_path = directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"

    def read_rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.path.read_text("utf-8").splitlines() if self.path.exists() else []:
            with suppress(json.JSONDecodeError):  # A killed run may leave a partial line.
                rows.append(json.loads(line))
        return rows

    def truncate(self, step: int) -> None:
        """Drop the rows after `step`, which the run is about to repeat."""
        lines = [json.dumps(row) + "\n" for row in self.read_rows() if row["step"] <= step]
        with open_atomic_writer(self.path, TRAINING_LOG) as temporary_path:
            temporary_path.write_text("".join(lines), "utf-8")
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log=SessionLog(status="START"))

    def append_row(self, step: int, stage: str, seconds: float, metrics: dict[str, float]) -> None:
        row = {"step": step, "stage": stage, "seconds": round(seconds, 1), **metrics}
        with wrap_write_errors(self.path), self.path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(row) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write_event(step=step, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        with wrap_write_errors(self._event_path):
            self._event_path.parent.mkdir(exist_ok=True)
            with self._event_path.open("ab") as stream:
                RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())


class Logging(Callback):
    """Logs every tenth step, the last, and each one to which a callback has added metrics."""

    def __init__(self, progress: TrainingProgress, log: RunLog | None, trackers: Sequence[Any]) -> None:
        self.progress, self.log, self.trackers = progress, log, trackers

    def on_step_end(self, state: TrainingState) -> None:
        is_last = state.should_stop or state.step == state.step_count
        if not (is_last or state.has_added_metrics or state.step % _LOG_INTERVAL == 0):
            return
        metrics = {}
        for name, value in state.metrics.items():
            try:
                metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise HandfulError(f"The metric '{name}' must be one number, got {value!r}.") from error
        if self.log:
            self.log.append_row(state.step, state.stage, self.progress.seconds, metrics)
        for tracker in self.trackers:
            _call_tracker(tracker.log, dict(metrics), step=state.step)


def create_trackers(log_with: Any, output_directory: Path | None) -> list[Any]:
    """Return a tracker of accelerate, not yet started, for each name or instance in `log_with`."""
    if not log_with:
        return []
    with warnings.catch_warnings():  # The import adds a warning filter.
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
        from accelerate.utils import LoggerType

    installed_names = list(map(str, get_available_trackers()))
    requested = list(log_with) if isinstance(log_with, list | tuple) else [log_with]
    trackers = [entry for entry in requested if isinstance(entry, GeneralTracker)]
    names = [str(entry) for entry in requested if not isinstance(entry, GeneralTracker)]
    for name in dict.fromkeys(installed_names if "all" in names else names):
        if not (tracker_class := LOGGER_TYPE_TO_CLASS.get(name)):
            raise HandfulError(
                f"`log_with` must be a GeneralTracker instance or one of {', '.join(LOGGER_TYPE_TO_CLASS)}, "
                f"got '{name}'.{format_suggestion(name, LOGGER_TYPE_TO_CLASS)}"
            )
        if name in LoggerType.list() and name not in installed_names:
            raise HandfulError(f"`log_with` names '{name}', which is not installed. Run: pip install {name}")
        if not tracker_class.requires_logging_directory:
            trackers.append(_call_tracker(tracker_class, _PROJECT_NAME))
        elif output_directory:
            trackers.append(_call_tracker(tracker_class, _PROJECT_NAME, str(output_directory / "trackers")))
        else:
            raise HandfulError(f"`log_with` names '{name}', which writes files, so `output` cannot be None.")
    return trackers


@contextmanager
def run_trackers(trackers: Sequence[Any], request: dict[str, Any]) -> Iterator[None]:
    """Start the trackers with the run's settings, and finish them on exit, after an error too."""
    with ExitStack() as stack:
        for tracker in trackers:
            _call_tracker(tracker.start)
            stack.callback(_call_tracker, tracker.finish)
            _call_tracker(tracker.store_init_configuration, dict(_flatten_settings(request, "")))
        yield


def _call_tracker(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Trackers need accelerate's process-wide state. If it remained, it would fix the caller's device."""
    from accelerate import PartialState

    if PartialState._shared_state:
        return function(*args, **kwargs)
    try:
        PartialState(cpu=True)
        return function(*args, **kwargs)
    finally:
        PartialState._reset_state()


def _flatten_settings(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, int | float | str) else str(value)
