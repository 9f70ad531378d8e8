"""What a verdict rests on: the weights and outputs that were compared, and the gaps."""
