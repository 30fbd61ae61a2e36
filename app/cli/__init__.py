"""The `prefrontal` command: its flags, and its subcommands."""

from app.cli.command import main

__all__ = ["main"]
