"""One module for each command, with `parse(arguments)` and `run(options)`, and what they share."""
