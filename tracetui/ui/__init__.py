"""The terminal UI. It renders a comparison and decides nothing."""

from .launch import run

__all__ = ["run"]
