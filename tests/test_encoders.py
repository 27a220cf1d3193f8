"""timm encoders, and the PyTorch engine in each precision."""

import re

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images

from handful._utils import hardware
from handful._utils.tensor_file import FORMAT_VERSION, TensorFile
from handful.classifier.features import compute_features, compute_features_and_signatures, split_signatures
from handful.data.decoding import decode_image
from handful.data.transforms import convert_to_float
from handful.encoders.encoder import Encoder
from handful.encoders.factory import create_encoder
from handful.encoders.files import deserialize_encoder, load_encoder, serialize_encoder
from handful.errors import HandfulError
from handful.inference import packing
from handful.inference.packing import Bfloat16Linear, Int8AfterGelu, Int8Linear, PackedConv
from handful.inference.torch_engine import TorchEngine

requires_int8 = pytest.mark.skipif(not hardware.has_cpu_feature("avx512_vnni", "avx_vnni"), reason="no VNNI")
IMAGE_SIZE_BY_MODEL = {
    "test_vit": 64,
    "test_vit2": 64,
    "test_resnet": 64,
    "test_convnext": 64,
    "test_efficientnet": 64,
    "mobilenetv3_small_050": 64,
    "deit_tiny_distilled_patch16_224": 64,
    "swin_tiny_patch4_window7_224": 224,
    "eva02_tiny_patch14_224": 56,
    "mixer_s32_224": 64,
    "levit_128s": 224,
}


def concatenate_layers(encoder, images):
    return torch.cat(encoder.extract_layers(images), 1)


@pytest.mark.parametrize(("name", "size"), IMAGE_SIZE_BY_MODEL.items())
def test_embeddings_match_timm_on_every_code_path(tmp_path, name, size):
    torch.manual_seed(0)
    config = timm.get_pretrained_cfg(name)
    reference = timm.create_model(name, **({"img_size": size} if config.fixed_input_size else {})).eval()
    for key, tensor in reference.state_dict().items():
        if re.search(r"running_|bn\d\.|gamma", key) and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)  # The initial values would hide an incorrect folding.
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    encoder = load_encoder(name, tmp_path / "weights.safetensors", size)
    images = torch.rand(2, 3, size, size)
    normalized_images = (images - torch.tensor(config.mean).view(3, 1, 1)) / torch.tensor(config.std).view(
        3, 1, 1
    )
    reference.reset_classifier(0)
    with torch.no_grad():
        expected = reference(normalized_images)
        layers = concatenate_layers(encoder, images)
        stored_spec, groups = serialize_encoder(encoder)
        tensors = {f"encoder.{key}": tensor for key, tensor in groups["encoder"].items()}
        restored = deserialize_encoder(TensorFile({"encoder": stored_spec}, tensors, FORMAT_VERSION))
        torch.testing.assert_close(encoder(images), expected)
        torch.testing.assert_close(restored(images), expected)
        torch.testing.assert_close(layers[:, : expected.shape[1]], expected)
        torch.testing.assert_close(
            TorchEngine(encoder, "float32").run(concatenate_layers, images), layers, atol=1e-4, rtol=1e-3
        )
        torch.testing.assert_close(
            concatenate_layers(encoder, images), layers
        )  # The engine did not modify it.
        features, signatures = split_signatures(compute_features_and_signatures(encoder, images))
        torch.testing.assert_close(features, compute_features(encoder, images))
    assert sum(encoder.compute_layer_dims()) == layers.shape[1]
    assert signatures.flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("precision", "min_similarity"),
    [("float32", 0.99999), ("bfloat16", 0.995), pytest.param("int8", 0.99, marks=requires_int8)],
)
def test_default_encoder_matches_float32_in_each_precision(default_encoder, precision, min_similarity):
    images = torch.cat(
        [
            convert_to_float(torch.from_numpy(decode_image(image, 224))[None])
            for image in load_sample_images().images
        ]
    )
    with torch.no_grad():
        actual = TorchEngine(default_encoder, precision).run(Encoder.forward, images)
        assert F.cosine_similarity(actual, default_encoder(images)).min() > min_similarity


@pytest.mark.skipif(not hardware.has_cpu_feature("avx512_bw"), reason="oneDNN has no bfloat16 kernels here")
@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "conv4"])
def test_packed_bfloat16_layers_match_float32(monkeypatch, name):
    monkeypatch.setattr(packing, "has_cpu_feature", lambda *_: True)
    torch.manual_seed(0)
    encoder, images = create_encoder(name, 32, [])[0], torch.rand(3, 3, 32, 32)
    engine = TorchEngine(encoder, "bfloat16")
    assert any(
        isinstance(layer, Bfloat16Linear | PackedConv) for layer in engine._optimized_encoder.modules()
    )
    with torch.no_grad():
        assert (
            F.cosine_similarity(
                engine.run(concatenate_layers, images), concatenate_layers(encoder, images)
            ).min()
            > 0.999
        )


@requires_int8
@pytest.mark.parametrize("layer_class", [Int8Linear, Int8AfterGelu])
@pytest.mark.parametrize("scale", [0.0, 0.1, 30.0])
def test_int8_layer_matches_float32_layer(layer_class, scale):
    torch.manual_seed(0)
    linear = torch.nn.Linear(96, 40).requires_grad_(False)
    tokens = F.gelu(scale * torch.randn(1, 50, 96))
    expected = linear(tokens)
    assert (layer_class(linear)(tokens.clone()) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("cpu_features", "allow_int8", "expected"),
    [
        ([], True, "float32"),
        (["avx512_vnni"], True, "int8"),
        (["avx512_vnni"], False, "float32"),
        (["avx512_vnni", "avx512_bf16"], False, "bfloat16"),
        (["avx512_vnni", "avx512_bf16", "amx_bf16"], True, "bfloat16"),
    ],
)
def test_precision_is_selected_by_cpu_features(monkeypatch, cpu_features, allow_int8, expected):
    monkeypatch.delenv("HANDFUL_PRECISION", raising=False)
    monkeypatch.setattr(
        hardware, "has_cpu_feature", lambda *requested: bool(set(requested) & set(cpu_features))
    )
    assert hardware.select_precision(torch.device("cpu"), allow_int8) == expected


def test_weights_of_another_model_are_rejected(encoder_config):
    with pytest.raises(HandfulError, match="Cannot load test_vit"):
        load_encoder("test_vit", encoder_config["weights"])


@pytest.mark.parametrize(
    ("name", "message"), [("resnet_18", "Did you mean 'resnet18'"), ("hf-hub:a/b", "neither")]
)
def test_unknown_encoder_name_is_rejected(name, message):
    with pytest.raises(HandfulError, match=message):
        load_encoder(name)
