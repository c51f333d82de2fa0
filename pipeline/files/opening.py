"""Chooses the kind of folder that a location names."""

from pathlib import Path

from ...configs.extras import require_extra
from ...configs.paths import is_s3_url, refuse_unknown_url
from .base import Files, Location
from .local import LocalFiles


def open_files(location: Location | Files) -> Files:
    if isinstance(location, Files):
        return location
    refuse_unknown_url(location)
    if not is_s3_url(location):
        return LocalFiles(Path(location).expanduser())
    require_extra("obstore", "s3", "an s3:// URL")
    from .s3 import S3Files

    return S3Files(str(location))
