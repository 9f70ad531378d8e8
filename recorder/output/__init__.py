"""The way from finished steps to the trace file, also for a run that hangs or dies."""
