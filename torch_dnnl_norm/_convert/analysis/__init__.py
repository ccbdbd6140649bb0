"""Tells what derived code would do, without running any of the program."""

from .dry_run import LOST, STORING_METHODS, DryRun, Outcome, direct_layers

__all__ = ["LOST", "STORING_METHODS", "DryRun", "Outcome", "direct_layers"]
