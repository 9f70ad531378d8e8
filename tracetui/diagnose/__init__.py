"""Why two runs differ, and whether one run is set up for its guarantee."""
