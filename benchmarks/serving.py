"""16 clients and 1,000 requests to `handful serve` on loopback, beside `predict` on the same files."""

import argparse
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from practice import read_task
from tables import print_machine

from handful import Classifier

CLIENT_COUNT, REQUEST_COUNT, CLASS_COUNT = 16, 1000, 10


def send_requests(port: int, image_paths: list[Path]) -> list[dict]:
    responses = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for path in image_paths:
            connection.request("POST", "/predict", path.read_bytes())
            responses.append(json.load(connection.getresponse()) | {"path": str(path)})
    return responses


def measure_server(model_path: Path, image_paths: list[Path]) -> tuple[list[dict], float]:
    """Return the responses in the order of `image_paths`, and the seconds that they took."""
    command = [sys.executable, "-m", "handful", "serve", str(model_path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/", server.stdout.readline())[1])
            send_requests(port, image_paths[:1])  # Warm-up.
            start_time = time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                shards = [image_paths[offset::CLIENT_COUNT] for offset in range(CLIENT_COUNT)]
                responses = list(executor.map(partial(send_requests, port), shards))
            seconds = time.perf_counter() - start_time
        finally:
            server.terminate()
    indices = range(len(image_paths))
    return [responses[index % CLIENT_COUNT][index // CLIENT_COUNT] for index in indices], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("practice", type=Path)
    task = read_task(parser.parse_args().practice / "grocery")
    support = next(task.sample_episodes(5, 1)).support[:CLASS_COUNT].ravel()
    model = Classifier(progress=False).fit(task.select_paths(support), task.targets[support])
    image_paths = task.select_paths(np.arange(REQUEST_COUNT) % len(task.image_paths))
    start_time = time.perf_counter()
    expected = [prediction.to_row() for prediction in model.classify(image_paths)]
    predict_seconds = time.perf_counter() - start_time

    with tempfile.TemporaryDirectory() as directory:
        model.save(model_path := Path(directory, "model.safetensors"))
        actual, server_seconds = measure_server(model_path, image_paths)
    match_count = sum(row == response for row, response in zip(expected, actual, strict=True))
    print_machine()
    print(f"{match_count} of {REQUEST_COUNT} responses equal the rows of predict.")
    print(
        f"Images a second: predict {REQUEST_COUNT / predict_seconds:.1f}, "
        f"served {REQUEST_COUNT / server_seconds:.1f} ({predict_seconds / server_seconds:.0%})."
    )


if __name__ == "__main__":
    main()
