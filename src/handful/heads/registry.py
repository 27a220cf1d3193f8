"""Heads by name.

The fields of a built-in head and the keys of its state are stored in model files, so they keep their names.
"""

from typing import Any

from handful.errors import HandfulError
from handful.heads.base import Head
from handful.heads.bd_cspn import BdCspnHead
from handful.heads.cosine import CosineHead
from handful.heads.gaussians import LearntHellingerHead
from handful.heads.hellinger import HellingerHead, SharedHellingerHead
from handful.heads.imprint import ImprintHead
from handful.heads.laplacian import LaplacianHead
from handful.heads.linear import LinearHead
from handful.heads.matching import MatchingHead
from handful.heads.prototype import PrototypeHead
from handful.heads.pt_map import PtMapHead
from handful.heads.simpleshot import SimpleShotHead
from handful.heads.tim import TimHead
from handful.plugins import Registry

_BUILT_IN_HEADS: tuple[type[Head], ...] = (
    *(HellingerHead, SharedHellingerHead, LearntHellingerHead),
    *(PrototypeHead, SimpleShotHead, MatchingHead, ImprintHead, LinearHead, CosineHead),
    *(BdCspnHead, LaplacianHead, TimHead, PtMapHead),
)
HEADS: Registry[type[Head]] = Registry("head", {head.name: head for head in _BUILT_IN_HEADS})


def make_head(name: str | Head, **settings: Any) -> Head:
    """Return a built-in or registered head.

    Args:
        name: The head's name. An instance of `Head` is returned as it is.
        **settings: Arguments for the head's constructor.

    Example:
        ```python
        result = evaluator.run(handful.make_head("tim", steps=100))
        ```
    """
    if isinstance(name, Head) and not settings:
        return name
    if not isinstance(name, str):
        raise HandfulError(
            f"head must be a name, or an instance of handful.Head without settings, got {name!r}."
        )
    head_class = HEADS.require(name)
    try:
        return head_class(**settings)
    except TypeError as error:
        raise HandfulError(
            f"The head '{name}' cannot be built with the settings {settings}: {error}."
        ) from error


def register_head(head: Any = None, /, *, name: str | None = None) -> Any:
    """Register a [`Head`][handful.Head] subclass under a name, for `--head`, recipes and model files.

    Use it as `@register_head` or `@register_head("name")`.

    Args:
        head: The class.
        name: The default is the class's `name` attribute.

    Example:
        ```python
        @handful.register_head("manhattan")
        class ManhattanHead(handful.Head):
            def fit(self, support):
                return {"means": support.means}

            def score(self, state, queries):
                return -torch.cdist(queries, state["means"], p=1)
        ```
    """
    return HEADS.register(head, name, _prepare_head)


def _prepare_head(head_class: Any, name: str) -> type[Head]:
    if not (isinstance(head_class, type) and issubclass(head_class, Head)):
        raise HandfulError(f"register_head takes a subclass of handful.Head, got {head_class!r}.")
    if head_class in _BUILT_IN_HEADS:
        raise HandfulError(f"The head '{head_class.name}' is built in. Register a subclass of it.")
    head_class.name = name
    return head_class
