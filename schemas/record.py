"""The base of the records."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Keeps the fields that it does not know, so that a record survives a reader older than its writer."""

    model_config = ConfigDict(extra="allow", defer_build=True)
