"""Builds the Typer application from the subcommands."""

from typing import Annotated

from typer import Exit, Option, Typer

from checks.cli import bot, commands, explain

_SUBCOMMANDS = (
    commands.run,
    commands.lint,
    commands.plan,
    commands.build,
    commands.coverage,
    commands.show,
    commands.badge,
    explain.explain,
    commands.init,
    bot.post,
    bot.status,
    bot.serve,
    bot.doctor,
)


def make_application(subcommand_name: str | None) -> Typer:
    """Return the application. Typer is slow to register options, so only the subcommand that was named is added.

    If `subcommand_name` is not a subcommand, all of them are added, so that `--help` and error messages can list them.
    """
    app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_main)
    named = [function for function in _SUBCOMMANDS if function.__name__ == subcommand_name]
    for function in named or _SUBCOMMANDS:
        # Without an explicit `short_help`, the list of subcommands would cut each sentence off at the end of the line.
        first_sentence = (function.__doc__ or "").partition(".")[0] + "."
        app.command(short_help=first_sentence)(function)
    return app


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"checks {version('paddock')}")
        raise Exit


def _main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check a pull request before or after you push it.

    The exit status is 0 if the change passes, 1 if something blocks it, and 2 if it could not be checked.
    """
