"""Exported files beside their models: five examples a class, and all of a task's other images as queries."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import handful.export  # noqa: F401  Disables ONNX Runtime's telemetry.

# isort: split
import onnxruntime
from practice import Task, read_tasks
from tables import print_header, print_machine, print_row

from handful import Classifier, export_onnx
from handful._utils.parallel import count_usable_cores
from handful.data.decoding import decode_image

COLUMNS = [
    "Same label as predict",
    "int8",
    "Accuracy: predict",
    "float",
    "int8",
    "Images a second: float",
    "int8",
]


def run_onnx_model(model_path: Path, image_paths: list[Path]) -> tuple[np.ndarray, float]:
    """Return the labels of the images at their own size, and the number of images a second."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_usable_cores()
    session = onnxruntime.InferenceSession(model_path, options)
    start_time = time.perf_counter()
    images = (decode_image(path).astype(np.float32).transpose(2, 0, 1)[None] / 255 for path in image_paths)
    labels = np.array([int(session.run(["label"], {"images": image})[0][0]) for image in images])
    return labels, len(labels) / (time.perf_counter() - start_time)


def measure_task(task: Task, model_path: Path, query_stride: int) -> tuple[int, list[float]]:
    """Return the number of queries, and the values of COLUMNS."""
    support = next(task.sample_episodes(5, 1)).support.ravel()
    queries = np.setdiff1d(np.arange(len(task.image_paths)), support)[::query_stride]
    query_paths, targets = task.select_paths(queries), task.targets[queries]
    model = Classifier(progress=False).fit(task.select_paths(support), task.targets[support])
    expected, results = model.predict(query_paths), []
    for int8 in (False, True):
        export_onnx(model, model_path, int8=int8)
        results.append(run_onnx_model(model_path, query_paths))
    exported_labels, throughputs = zip(*results, strict=True)
    agreements = [100 * np.mean(labels == expected) for labels in exported_labels]
    accuracies = [100 * np.mean(labels == targets) for labels in (expected, *exported_labels)]
    return len(queries), [*agreements, *accuracies, *throughputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("practice", type=Path)
    parser.add_argument("--every", type=int, default=1, help="The stride over the queries.")
    arguments = parser.parse_args()
    print_machine()
    print_header(["Task", "Images", *COLUMNS])
    query_counts, rows = [], []
    with tempfile.TemporaryDirectory() as directory:
        for task in read_tasks(arguments.practice):
            query_count, row = measure_task(task, Path(directory, "model.onnx"), arguments.every)
            print_row(task.name, query_count, *(f"{value:.1f}" for value in row))
            query_counts.append(query_count)
            rows.append(row)
    print_row("All", sum(query_counts), *(f"{value:.2f}" for value in np.average(rows, 0, query_counts)))


if __name__ == "__main__":
    main()
