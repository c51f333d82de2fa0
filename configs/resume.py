"""Marks the settings that may differ when a run is resumed. Every other setting decides a score, and is fixed."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

MAY_CHANGE = "may change on a resume"
MayChange = Annotated[T, MAY_CHANGE]
"""Wraps the type of a field, as in `retries: MayChange[int]`. On a table it covers every key."""


def fixed_settings(model: type[BaseModel], table: dict[str, Any]) -> dict[str, Any]:
    """The dumped table without the keys that its model marks. A key that the model lacks, as a plugin's, is kept."""
    fixed = {}
    for key, value in table.items():
        field = model.model_fields.get(key)
        if field and MAY_CHANGE in field.metadata:
            continue
        inner = field and field.annotation
        is_table = isinstance(value, dict) and isinstance(inner, type) and issubclass(inner, BaseModel)
        fixed[key] = fixed_settings(inner, value) if is_table else value  # pyright: ignore[reportArgumentType]
    return fixed
