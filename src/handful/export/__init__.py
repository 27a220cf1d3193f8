"""A classifier as one ONNX file."""

import os

# ONNX Runtime's official builds send telemetry unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

INPUT_NAME = "images"
