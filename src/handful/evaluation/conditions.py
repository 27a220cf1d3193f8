"""Perturbations of the queries."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from handful._utils.formatting import format_epsilon
from handful.errors import HandfulError, format_suggestion
from handful.perturbations.corruptions import CORRUPTIONS

ATTACKS = ("fgsm", "pgd", "auto")
_SMALL_EPSILONS = tuple(level / 255 for level in (1, 2, 4, 8))


@dataclass(frozen=True)
class Perturbation:
    """An attack or a corruption, applied to images at the data set's own size.

    Args:
        kind: The attacks `fgsm`, `pgd` and `auto`, or the corruptions `noise`, `blur`, `jpeg`, `contrast`
            and `fog`.
        strength: An attack's epsilon or the noise's sigma, on pixels in [0, 1]; the sigma of `blur` in
            pixels; otherwise a fraction. 0 changes nothing.
        steps: The number of steps of `pgd`.

    Example:
        ```python
        result = evaluator.run("prototype", Perturbation("pgd", 8 / 255))
        ```
    """

    kind: str
    strength: float
    steps: int = 20

    def __post_init__(self) -> None:
        kinds = [*ATTACKS, *CORRUPTIONS]
        if self.kind not in kinds:
            raise HandfulError(
                f"'{self.kind}' is not one of {', '.join(kinds)}.{format_suggestion(self.kind, kinds)}"
            )
        limit = 1.0 if self.is_attack else CORRUPTIONS[self.kind].limit
        if not 0 <= self.strength <= limit:
            hint = " Pixels run from 0 to 1: write 8/255 for 8 grey levels."
            raise HandfulError(
                f"For {self.kind}, {self.strength_name} must be from 0 to {limit:g}, got {self.strength:g}."
                + hint * (self.is_attack or self.kind == "noise")
            )
        if self.steps < 1:
            raise HandfulError(f"`steps` must be at least 1, got {self.steps}.")

    @property
    def is_attack(self) -> bool:
        return self.kind in ATTACKS

    @property
    def strength_name(self) -> str:
        return "epsilon" if self.is_attack else CORRUPTIONS[self.kind].strength_name

    @property
    def formatted_strength(self) -> str:
        return format_epsilon(self.strength) if self.is_attack else f"{self.strength:g}"


def build_perturbation_series(
    kinds: Iterable[str], strengths: Iterable[float] = (), steps: int = 20
) -> list[list[Perturbation]]:
    """Return for each kind its perturbations from strength 0 up. No `strengths` gives the usual ones."""
    series, strengths = [], tuple(strengths)
    for kind in dict.fromkeys(kinds):
        clean = Perturbation(kind, 0, steps)
        # For an attack: the literature's epsilons, then ANROT-HELANet's, which match its noise levels.
        default_strengths = (
            _SMALL_EPSILONS + CORRUPTIONS["noise"].strengths
            if clean.is_attack
            else CORRUPTIONS[kind].strengths
        )
        series.append(
            [replace(clean, strength=strength) for strength in sorted({0, *(strengths or default_strengths)})]
        )
    return series
