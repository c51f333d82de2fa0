"""Marks the settings that may differ when a run is resumed. All others affect the score, and must stay the same."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

MAY_CHANGE = "may change on a resume"
MayChange = Annotated[T, MAY_CHANGE]
"""Wraps the type of a field, as in `retries: MayChange[int]`. If the field is a table, all its keys may change."""


def fixed_settings(model: type[BaseModel], table: dict[str, Any]) -> dict[str, Any]:
    """Return a dumped table without the keys that its model marks as `MayChange`.

    A key that the model does not declare, such as a plugin's, is kept.
    """
    fixed = {}
    for key, value in table.items():
        field = model.model_fields.get(key)
        if field and MAY_CHANGE in field.metadata:
            continue
        inner = field and field.annotation
        is_table = isinstance(value, dict) and isinstance(inner, type) and issubclass(inner, BaseModel)
        fixed[key] = fixed_settings(inner, value) if is_table else value  # pyright: ignore[reportArgumentType]
    return fixed
