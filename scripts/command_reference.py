"""Generates docs/commands.md from the CLI's help texts."""

from podfold.cli.app import COMMANDS, build_app


def render_command_reference() -> str:
    reference = build_app(full_help_commands=COMMANDS).generate_docs()
    return f"<!-- Written by `make generate`. Do not edit. -->\n{reference.rstrip()}\n"
