"""Converts a model to an ONNX graph, quantises it, and verifies the file against the model."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful._utils.file_kinds import ONNX
from handful._utils.filesystem import check_writable, open_atomic_writer
from handful._utils.progress import track_progress
from handful._utils.torch_state import suppress_logs
from handful.classifier.model import Model
from handful.data.decoding import ImageInput, decode_image
from handful.data.transforms import convert_to_float
from handful.errors import HandfulError, require_extra
from handful.export import INPUT_NAME
from handful.perturbations.noise import add_noise
from handful.version import __version__

with require_extra("export"):
    import onnx
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper
    from onnxscript import opset18

_OPSET = 21
_FLOAT_TOLERANCE, _INT8_TOLERANCE = 0.005, 0.15
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less an allowance for the graph.
_QUANTIZATION_BLOCK_SIZE = 128
_MIN_QUANTIZED_ELEMENTS = 4096
_WEIGHT_RANKS = {"Conv": 4, "Gemm": 2, "MatMul": 2}  # A head's matrices have rank 3, and stay in float32.


@dataclass(frozen=True)
class Agreement:
    """How closely an ONNX file matches its model: the result of [`export_onnx`][handful.export_onnx].

    Attributes:
        images: The number of images compared: 12 generated ones, and those of `check`.
        same_label: How many of them get the model's label.
        difference: The largest difference in a class score. The true class's margin is typically 1.
        full_size_difference: The largest change of a probability when an image of `check` is passed at its
            own size, and not resized first.

    Example:
        ```python
        agreement = handful.export_onnx(model, "model.onnx", check="new/")
        print(agreement.same_label / agreement.images)
        ```
    """

    images: int
    same_label: int
    difference: float
    full_size_difference: float = 0.0


def write_onnx(
    model: Model, path: Path, int8: bool = False, check_images: Sequence[ImageInput] = ()
) -> Agreement:
    """Write `path` only if the graph agrees with `model`, on generated images and on `check_images`."""
    if path.suffix.lower() != ".onnx":
        raise HandfulError(f"handful exports ONNX only, so the file name must end in .onnx, got {path}.")
    check_writable(path, ONNX)
    proto = convert_to_onnx(model)
    if int8:
        quantize_weights(proto.graph)
    with open_atomic_writer(path, ONNX) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
        agreement = measure_agreement(temporary_path, model, check_images)
        if not agreement.difference <= (_INT8_TOLERANCE if int8 else _FLOAT_TOLERANCE):  # Or NaN.
            raise HandfulError(
                f"Not written: the ONNX file's scores differ from the model's by {agreement.difference:.3g}."
                + (" Export this encoder without `int8=True`." if int8 else "")
            )
    return agreement


class _ExportedModule(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model.strip_examples()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, novelty = self.model.compute_outputs(images)
        return logits, logits.softmax(1), novelty > 0


def convert_to_onnx(model: Model) -> onnx.ModelProto:
    """Return one graph for any batch size, height and width."""
    if sum(weight.nbytes for weight in model.encoder.parameters()) > _MAX_WEIGHT_BYTES:
        raise HandfulError(
            f"The encoder {model.encoder.spec.name} is larger than the 2 GB that one ONNX file holds."
        )
    try:
        with suppress_logs("torch.onnx"), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _ExportedModule(model).eval(),
                (torch.zeros(2, 3, 41, 43),),
                input_names=[INPUT_NAME],
                output_names=["logits", "probabilities", "unknown"],
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
                custom_translation_table={torch.ops.aten._cdist_forward.default: _translate_cdist},
                opset_version=_OPSET,
                verbose=False,
            )
    except RuntimeError as error:
        reason = _get_first_line(error.__cause__ or error)
        raise HandfulError(f"PyTorch cannot export {_describe_components(model)}: {reason}") from error
    assert program
    proto = program.model_proto
    _remove_stack_traces(proto.graph)
    _add_label_output(proto.graph, [str(label) for label in model.classes])
    properties = {
        "classes": model.classes,
        "intensity_scale": model.support_set.intensity_scale,
        "size": model.encoder.spec.size,
    }
    helper.set_model_props(proto, {name: json.dumps(value) for name, value in properties.items()})
    proto.producer_name, proto.producer_version = "handful", __version__
    return proto


def quantize_weights(graph: onnx.GraphProto) -> None:
    """Round the encoder's weights to int8, in place.

    ONNX Runtime's dynamic quantiser scales activations by the whole batch, so one image's result would depend
    on the others. Here only the weights are rounded, and the runtime chooses how to multiply by them.
    """
    op_types = {node.input[1]: node.op_type for node in graph.node if node.op_type in _WEIGHT_RANKS}
    for tensor in list(graph.initializer):
        name, op_type = tensor.name, op_types.get(tensor.name, "")
        if len(tensor.dims) != _WEIGHT_RANKS.get(op_type) or np.prod(tensor.dims) < _MIN_QUANTIZED_ELEMENTS:
            continue
        weights = numpy_helper.to_array(tensor)
        attributes: dict[str, Any] = {"axis": 0}
        if op_type == "MatMul":
            block_size = attributes["block_size"] = _QUANTIZATION_BLOCK_SIZE
            scales = _compute_scales(np.maximum.reduceat(np.abs(weights), range(0, len(weights), block_size)))
            divisors = scales.repeat(block_size, 0)[: len(weights)]
        else:
            divisors = _compute_scales(np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True))
            scales = divisors.ravel()
        input_names = [f"{name}.quantized", f"{name}.scales"]
        tensor.CopyFrom(numpy_helper.from_array(np.rint(weights / divisors).astype(np.int8), input_names[0]))
        graph.initializer.append(numpy_helper.from_array(scales, input_names[1]))
        graph.node.insert(0, helper.make_node("DequantizeLinear", input_names, [name], **attributes))


@torch.no_grad()
def measure_agreement(path: Path, model: Model, images: Sequence[ImageInput]) -> Agreement:
    """Compare `path` with `model` on generated batches, and on `images` as `predict` reads them."""
    size, scale = model.encoder.spec.size, model.support_set.intensity_scale
    generated_batches = list(_generate_test_batches(size))

    def run_session(batch: Tensor) -> Tensor:
        return torch.from_numpy(session.run(["logits"], {INPUT_NAME: batch.numpy()})[0])

    def load_batch(index: int, size: int | None) -> Tensor:
        return convert_to_float(torch.from_numpy(decode_image(images[index], size, index, scale))[None])

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        actual_logits = list(map(run_session, generated_batches))
    except Exception as error:  # The runtime's errors share no other type.
        raise HandfulError(
            f"ONNX Runtime cannot run {_describe_components(model)}: {_get_first_line(error)}"
        ) from error
    expected_logits, full_size_difference = list(map(model, generated_batches)), 0.0
    for index in track_progress(range(len(images)), "Checking", len(images)):
        expected_logits.append(model(batch := load_batch(index, size)))
        actual_logits.append(run_session(batch))
        change = expected_logits[-1].softmax(1) - run_session(load_batch(index, None)).softmax(1)
        full_size_difference = max(full_size_difference, float(change.abs().max()))
    expected, actual = torch.cat(expected_logits), torch.cat(actual_logits)
    errors = (expected - actual) / model.temperature
    max_error = float((errors - errors.mean(1, keepdim=True)).abs().max())
    agreement_count = int((expected.argmax(1) == actual.argmax(1)).sum())
    return Agreement(len(expected), agreement_count, max_error, full_size_difference)


def _generate_test_batches(size: int) -> Iterator[Tensor]:
    """Yield smooth random images that are enlarged, unchanged and reduced, each with a noisy copy."""
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (3, size // 4, size // 5),
        (2, size, size),
        (1, size // 2, size + 9),
        (2, 2 * size + 1, 3 * size),
    ]
    for count, height, width in shapes:
        octaves = (torch.rand(count, 3, side, side, generator=generator) for side in (2, 5, 13))
        shape = (max(height, 1), max(width, 1))
        images = torch.stack([F.interpolate(octave, shape, mode="bilinear") for octave in octaves]).mean(0)
        yield torch.cat([images, add_noise(images[:1], 0.1, generator)])


def _translate_cdist(x1: Any, x2: Any, p: float, compute_mode: int | None = None) -> Any:
    """Translate `torch.cdist`, which users' heads often call and PyTorch's exporter lacks."""
    op: Any = opset18
    differences = op.Abs(op.Sub(op.Unsqueeze(x1, [-2]), op.Unsqueeze(x2, [-3])))
    if p == math.inf:
        return op.ReduceMax(differences, [-1], keepdims=0)
    if p == 0:
        return op.ReduceSum(op.Sign(differences), [-1], keepdims=0)
    return op.Pow(op.ReduceSum(op.Pow(differences, float(p)), [-1], keepdims=0), 1 / p)


def _remove_stack_traces(graph: onnx.GraphProto) -> None:
    """PyTorch records a stack trace on each node, which discloses this installation's paths."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


def _add_label_output(graph: onnx.GraphProto, class_names: list[str]) -> None:
    encoded = np.array([name.encode(errors="backslashreplace") for name in class_names], object)
    graph.initializer.append(helper.make_tensor("class_names", TensorProto.STRING, [len(encoded)], encoded))
    graph.node.append(helper.make_node("ArgMax", ["logits"], ["class_index"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["class_names", "class_index"], ["label"]))
    graph.output.append(helper.make_tensor_value_info("label", TensorProto.STRING, ["batch"]))


def _compute_scales(max_magnitudes: np.ndarray) -> np.ndarray:
    return max_magnitudes.clip(1e-20) / np.float32(127)


def _describe_components(model: Model) -> str:
    return f"the encoder {model.encoder.spec.name} with the head {model.head.name}"


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
