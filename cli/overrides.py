"""Lets a command take any key of the config as an option."""

import difflib

import click


class ConfigCommand(click.Command):
    """Passes `--dotted.key VALUE` pairs to the command as `overrides`."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            "CONFIG is a TOML file or a shipped example's name, such as demo. Any of its keys can be overridden, "
            "as in --taskset.limit 10 or --env.agent.model my-model; the value null removes a key."
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = [name for parameter in self.get_params(ctx) for name in parameter.opts if name.startswith("--")]
        overrides, rest, words = {}, [], iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if word == "--":
                rest += [word, *words]
                break
            if not name.startswith("--") or name in own:
                rest.append(word)
                continue
            if near := difflib.get_close_matches(name, own, cutoff=0.8):
                raise click.NoSuchOption(name, possibilities=near, ctx=ctx)
            value = value if equals else next(words, "--")
            if not equals and value.startswith("--"):
                raise click.UsageError(f"{name} is not an option; if it is a config key, it needs a value", ctx)
            if overrides.setdefault(name[2:], value) != value:
                raise click.UsageError(
                    f'{name} is given twice; give one value, and write a list as \'["a", "b"]\'. '
                    f'To start a run for each value, write --sweep.{name[2:]} \'["a", "b"]\'.',
                    ctx,
                )
        remaining = super().parse_args(ctx, rest)
        ctx.params["overrides"] = overrides
        return remaining
