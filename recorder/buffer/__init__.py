"""The records of the open step."""
