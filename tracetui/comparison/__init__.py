"""Decides whether two traces are identical, and where they diverge. It holds no wording."""
