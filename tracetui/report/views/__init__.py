"""What is worked out only when it is shown: the tree, search, the timeline and the maps."""
