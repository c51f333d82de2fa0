"""The commands that go through a run's stored traces."""

from pathlib import Path
from typing import Any

import click

from .options import COUNT, FOLDER, LocalPath, as_json, redis

commands = click.Group()
_flagged = click.option("--flagged", metavar="SCAN", help="Take only the rollouts that this scan's model flagged.")


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.argument("pattern")
@click.option("-E", "--regex", is_flag=True, help="PATTERN is a Python regular expression, and not plain text.")
@click.option("-i", "--ignore-case", is_flag=True, help="Match upper and lower case alike.")
@click.option("-l", "--rollouts-only", is_flag=True, help="Print only the id of each rollout that has a match.")
@click.option("-m", "--limit", type=COUNT, metavar="N", help="Stop after N lines of output.")
@_flagged
@click.option("--json", "as_json", is_flag=True, help="Print each match as a line of JSON.")
def search(**options: Any) -> int:
    """Print the lines of a run's transcripts that hold a text.

    It reads every message, tool call, result, diff, verify output and error. As with grep, the exit status is 1 if
    nothing matches. Put -- before a PATTERN that starts with a hyphen.
    """
    from ..search import search

    return search(**options)


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--rubric", metavar="NAME", help="A ready question: reward-hacking, refusals or broken-environment.")
@click.option("--question", metavar="TEXT", help="Your own question. A transcript is flagged if the answer is yes.")
@click.option("--name", metavar="SCAN", help="The scan's name. Default: the rubric's, or `question`.")
@click.option("--model", metavar="MODEL", help="The model that reads the transcripts.")
@click.option("--provider", metavar="NAME", help="openai, anthropic, gemini, openrouter, deepseek or ollama.")
@click.option("--base-url", metavar="URL", help="The endpoint, if it is no provider's.")
@click.option("--api-key-var", metavar="VARIABLE", help="The environment variable that holds the key.")
@click.option("--rpm", type=COUNT, metavar="N", help="The most requests a minute.")
@click.option("--tpm", type=COUNT, metavar="N", help="The most tokens a minute.")
@click.option("--max-calls", type=COUNT, metavar="N", help="The most requests in flight.")
@click.option("--context-tokens", type=COUNT, metavar="N", help="The model's context window. Default: find it out.")
@click.option(
    "--config",
    type=LocalPath(path_type=Path),
    metavar="FILE",
    help="A TOML file with the keys above, or others of a judge's endpoint, such as api, price and sampling.",
)
@click.option("--limit", type=COUNT, metavar="N", help="Read at most N more transcripts.")
@click.option("--fresh", is_flag=True, help="Replace the findings of an earlier scan of this name.")
@click.option("--dry-run", is_flag=True, help="Print the first request and the size of the scan. Send nothing.")
@as_json
@redis
def scan(**options: Any) -> int:
    """Ask a model a question about each transcript of a run.

    The findings are model-labelled, and change no reward. The same command again resumes. With a Redis, the calls
    share the limits of its fleet.
    """
    from ..scan import scan

    return scan(**options)


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option(
    "--format", "kind", type=click.Choice(["verifiers", "atif", "messages", "parquet", "csv", "inspect"]), required=True
)
@click.option(
    "--out",
    type=LocalPath(path_type=Path),
    required=True,
    help="The file to create; for atif, a folder. For inspect, NAME.eval.",
)
@click.option("--min-reward", type=float, metavar="REWARD", help="Export only rollouts that scored at least this.")
@_flagged
def export(**options: Any) -> int:
    """Write a run's traces in another program's format."""
    from ..export import export

    return export(**options)


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--config", metavar="FILE", help="Take the rewards and metrics from this file.")
@click.option("--out", type=FOLDER, required=True, metavar="DIR", help="The new run goes in DIR/RUN.")
@click.option("--fresh", is_flag=True, help="If DIR/RUN already exists under --out, move it aside.")
def replay(**options: Any) -> int:
    """Score saved traces again, with no agent or Redis."""
    from ..replay import replay

    return replay(**options)
