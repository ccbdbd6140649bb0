"""Tells what derived code would do, without running any of the program."""

from .dry_run import LOST, DryRun, Outcome

__all__ = ["LOST", "DryRun", "Outcome"]
