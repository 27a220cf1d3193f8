"""Registries of named components, and the loading of users' files that add to them."""

import sys
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata, util
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from handful.errors import HandfulError, format_suggestion

T = TypeVar("T", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "handful.plugins"


class Registry(dict[str, T]):
    """Classes or factory functions by name. `kind` is `head`, `backbone` or `loss`."""

    def __init__(
        self, kind: str, built_in: dict[str, T] | None = None, reserved_names: Iterable[str] = ()
    ) -> None:
        super().__init__(built_in or {})
        self.kind, self.built_in_names = kind, frozenset([*self, *reserved_names])

    def register(self, target: Any, name: str | None, prepare: Callable[[Any, str], T]) -> Any:
        """Implement `@decorator`, `@decorator("name")` and `@decorator(name="name")`.

        `prepare` checks the component, and returns the entry. A user's earlier entry of that name is
        replaced, so that a notebook cell can run twice.
        """
        if target is None or isinstance(target, str):
            return lambda component: self.register(component, name or target, prepare)
        name = name or getattr(target, "__dict__", {}).get("name") or getattr(target, "__name__", None)
        if not (name and isinstance(name, str)):
            raise HandfulError(f"register_{self.kind} takes a class or a named function, got {target!r}.")
        if name in self.built_in_names:
            raise HandfulError(f"The {self.kind} name '{name}' is built in. Register it under another name.")
        self[name] = prepare(target, name)
        return self[name]

    def find(self, name: str) -> T | None:
        """Return the entry registered as `name`, or else a user's whose class has that name."""
        if name not in self:
            load_entry_points()
        user_entries = (entry for key, entry in self.items() if key not in self.built_in_names)
        return self.get(name) or next((entry for entry in user_entries if entry.__name__ == name), None)

    def require(self, name: str) -> T:
        if entry := self.find(name):
            return entry
        choices = f" Registered: {', '.join(self)}." if self else ""
        raise HandfulError(
            f"There is no {self.kind} '{name}'.{format_suggestion(name, self)}{choices} If it is your own, "
            f"decorate it with @handful.register_{self.kind}('{name}'), and load that file as a plugin."
        )


def load_plugin(path: str | PathLike[str]) -> None:
    """Run a Python file that registers heads, backbones or losses. A file runs once in a process.

    Args:
        path: The file. It may import the modules beside it.

    Example:
        ```python
        handful.load_plugin("my_components.py")
        model = handful.load("model.safetensors")
        ```
    """
    _import_file(Path(path).resolve())


@cache
def load_entry_points() -> None:
    """Import the modules that installed packages list in the group `handful.plugins`."""
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # A package's code may raise any type.
            raise HandfulError(f"The installed plugin {entry_point.value} failed: {error!r}.") from error


@cache
def _import_file(path: Path) -> None:
    module_name = f"handful_plugin_{path.stem}"
    spec = util.spec_from_file_location(module_name, path)
    if not (spec and path.is_file()):
        raise HandfulError(f"plugin must be an existing .py file, got {path}.")
    module = sys.modules[module_name] = util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        # From the source: cached bytecode misses an edit of equal size within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # A user's code may raise any type.
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        location = f"{path}, line {lines[-1]}," if lines else path
        raise HandfulError(f"The plugin {location} raised {type(error).__name__}: {error}") from error
