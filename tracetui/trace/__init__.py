"""What a trace holds: its records, their vocabulary, and the options of the recording."""
