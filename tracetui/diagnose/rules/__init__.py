"""The cause rules. Every module here is found by `ranking.py`, which shows how to write one."""
