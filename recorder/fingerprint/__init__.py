"""What a trace says about the run's code, settings and machine. Reading it changes nothing."""
