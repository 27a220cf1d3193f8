"""The Fréchet Inception distance between two sets of images."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from handful._utils.hardware import select_device
from handful._utils.torch_state import fork_random_state, use_ieee_float32
from handful.encoders.encoder import Encoder
from handful.encoders.files import load_encoder
from handful.inference.engine import create_engine

STANDARD_NETWORK, FALLBACK_NETWORK = "inception-2015-12-05", "inception_v3.tv_in1k"


@dataclass(frozen=True)
class FidNetwork:
    """Distances from different networks do not compare, so each result carries the name."""

    name: str
    embed: Callable[[Tensor], Tensor]  # Images [N, 3, H, W] in [0, 1] to features on the CPU.


def load_fid_network(name: str | None = None) -> FidNetwork:
    """Return the named encoder, else the standard network if it can be downloaded, else timm's."""
    if name is None:
        try:
            return _load_standard_network()
        except OSError:
            name = FALLBACK_NETWORK
    engine = create_engine(load_encoder(name))
    return FidNetwork(name, lambda images: engine.run(Encoder.forward, images))


def _load_standard_network() -> FidNetwork:
    with warnings.catch_warnings():  # The import adds warning filters.
        from torch_fidelity import FeatureExtractorInceptionV3

    device = select_device()
    with fork_random_state():
        network = FeatureExtractorInceptionV3(STANDARD_NETWORK, ["2048"], verbose=False).to(device)

    @use_ieee_float32()
    def embed_images(images: Tensor) -> Tensor:
        return network((255 * images).round().byte().to(device))[0].cpu()

    return FidNetwork(STANDARD_NETWORK, embed_images)


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """|m1 - m2|^2 + tr(S1 + S2 - 2 (S1 S2)^1/2) for two sets of rows [N, D].

    With S = R'R, the trace of the root is the nuclear norm of R1 R2', which is exact for fewer rows than D.
    """
    sets = first.double(), second.double()
    first_factor, second_factor = (
        torch.linalg.qr((rows - rows.mean(0)) / math.sqrt(len(rows) - 1), "r").R for rows in sets
    )
    cross_trace = torch.linalg.matrix_norm(first_factor @ second_factor.T, "nuc")
    trace = first_factor.square().sum() + second_factor.square().sum() - 2 * cross_trace
    return float((sets[0].mean(0) - sets[1].mean(0)).square().sum() + trace.clamp_min(0))
