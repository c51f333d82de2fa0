"""The base class of the records."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A model that keeps unknown fields, so that an older reader does not drop what a newer writer added."""

    model_config = ConfigDict(extra="allow", defer_build=True)
