"""Writes a trace, off the training thread and in bounded memory."""
