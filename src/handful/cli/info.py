"""`handful info`."""

from handful._utils.file_kinds import is_onnx
from handful._utils.formatting import format_epsilon
from handful.cli.options import ModelFile
from handful.cli.output import print_result
from handful.errors import format_list


def info(model_file: ModelFile) -> None:
    """Show what a model file holds."""
    if is_onnx(model_file):
        from handful.export.onnx_model import OnnxModel

        onnx_model = OnnxModel(model_file)
        class_count = len(onnx_model.classes)
        print_result(
            f"ONNX file: {model_file}, from `handful export`, at {onnx_model.size} pixels",
            f"{class_count} classes: {format_list(onnx_model.classes, class_count)}",
        )
        return
    from handful.classifier.serialization import load_model
    from handful.classifier.summary import format_summary

    model = load_model(model_file)
    spec, scale = model.encoder.spec, model.support_set.intensity_scale
    settings = [f"{name} {value}" for name, value in model.head.get_settings().items()]
    settings.append(f"earlier layers at weight {model.intermediate_weight:g}")
    epsilon = spec.training_epsilon
    print_result(
        f"Model file: {model_file}, format version {model.format_version}",
        f"Encoder: {spec.name} at {spec.size} pixels"
        + (f", tuned against attacks of {format_epsilon(epsilon)}" if epsilon else ""),
        f"Head: {model.head.name} ({', '.join(settings)})",
    )
    if scale and scale.white > scale.black:
        print_result(f"Deep images: {scale.black:g} is black, {scale.white:g} is white")
    print_result(*format_summary(model.summary, model.support_set, list_all_classes=True))
