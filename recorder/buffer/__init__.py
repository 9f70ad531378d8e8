"""The step buffer: the records of the step that is running, kept in columns."""
