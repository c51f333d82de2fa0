"""The options and types of value that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ...configs.paths import is_s3_url, refuse_unknown_url, refuse_url

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combined(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


class LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        refuse_url(value, param.opts[0] if param else "")
        return super().convert(value, param, ctx)


class _Folder(click.Path):
    """A folder of results, on this machine or in an object store."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        refuse_unknown_url(value)
        return value if is_s3_url(value) else super().convert(value, param, ctx)


FOLDER = _Folder(file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, max=10**6)

redis = click.option("--redis", "url", metavar="URL", envvar="REDIS_URL", help="The Redis server. Default: $REDIS_URL.")
out = click.option(
    "--out", type=FOLDER, default="runs", metavar="DIR", help="A folder or s3:// URL for the runs. Default: runs."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_options = combined(
    click.argument("config"),
    redis,
    click.option("--fresh", is_flag=True, help="Start over under the same name. An old folder is moved aside."),
    click.option(
        "--dry-run", is_flag=True, help="Check the config and the tasks. Print the config and the first task."
    ),
)
