"""Recipes from TOML files, with overrides."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from handful.errors import HandfulError, format_suggestion
from handful.schema import get_adapter
from handful.training.recipe import Recipe

# Values by dotted key, or a list of those and of `key=value` strings. Later ones win.
Overrides: TypeAlias = Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

_BUILT_IN_DIRECTORY = Path(__file__).with_name("recipes")
_EXPECTED_BY_ERROR_TYPE = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "dict_type": "a table",
    "dataclass_type": "a table",
}


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN_DIRECTORY.glob("*.toml"))


def load_recipe(source: str | PathLike[str], overrides: Overrides = ()) -> Recipe:
    """Return a checked recipe for [`train`][handful.train].

    Args:
        source: The name of a built-in recipe, or a TOML file.
        overrides: A dictionary from dotted keys to values, or strings like `stages.episodes.epsilon=8/255`.

    Example:
        ```python
        recipe = handful.load_recipe("protonet", {"network.backbone": "conv4", "stages.episodes.way": 10})
        ```
    """
    table = _read_table(str(source), Path(), ())
    for key, value in parse_overrides(overrides):
        parts = key.split(".")
        if parts[0] == "stages" and parts[1:] and parts[1] not in (stages := table.get("stages", {})):
            raise HandfulError(f"The recipe has no stage '{parts[1]}'. Its stages: {', '.join(stages)}.")
        for part in reversed(parts):
            value = {part: value}
        table = _merge_tables(table, value)
    return parse_recipe(table)


def parse_overrides(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value."""
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides:
        if not isinstance(override, str):
            for key, value in override.items():
                yield key, str(value) if isinstance(value, PathLike) else value
            continue
        key, separator, text = (part.strip() for part in override.partition("="))
        if not separator:
            raise HandfulError(f"The override '{override}' is not of the form key=value.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:  # A string whose quotes the shell has removed.
            value = text
        yield key, value


def parse_recipe(table: dict[str, Any]) -> Recipe:
    try:
        return get_adapter(Recipe).validate_python(table, by_alias=True, by_name=False)
    except ValidationError as error:
        raise HandfulError(_format_error(error.errors()[0])) from error


def _read_table(source: str, directory: Path, extending_paths: tuple[Path, ...]) -> dict[str, Any]:
    names = list_recipe_names()
    path = _BUILT_IN_DIRECTORY / f"{source}.toml" if source in names else directory / source
    if not path.is_file():
        raise HandfulError(
            f"'{source}' is neither a recipe nor a file.{format_suggestion(source, names)} "
            f"Recipes: {', '.join(names)}."
        )
    if path.resolve() in extending_paths:
        raise HandfulError(f"{path} extends itself.")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise HandfulError(f"{path} is not valid TOML in UTF-8: {error}") from error
    if "extends" not in table:
        return table
    base = _read_table(str(table.pop("extends")), path.parent, (*extending_paths, path.resolve()))
    return _merge_tables(base, table)


def _merge_tables(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {key: _merge_tables(base.get(key), value) for key, value in update.items()}


def _format_error(error: Any) -> str:
    parts = [part for part in error["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    if error["type"] == "unexpected_keyword_argument":
        valid_keys = _list_keys(parts[:-1])
        hint = format_suggestion(parts[-1], valid_keys) or f" Keys there: {', '.join(valid_keys)}."
        return f"The recipe has an unknown key '{key}'.{hint}"
    if error["type"] == "value_error":
        return f"In the recipe{f', under {key}' if key else ''}: {str(error['ctx']['error']).rstrip('.')}."
    expected = _EXPECTED_BY_ERROR_TYPE.get(error["type"], error["msg"].removeprefix("Input should be "))
    return f"In the recipe, {key} must be {expected}, got {error['input']!r}."


def _list_keys(table_path: list[str]) -> list[str]:
    """Return the keys that the table at `table_path` accepts."""
    root = schema = get_adapter(Recipe).json_schema()
    for part in table_path:
        schema = schema.get("properties", {}).get(part) or schema["additionalProperties"]
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return list(schema["properties"])
