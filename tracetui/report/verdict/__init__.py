"""Words the result of a comparison. It decides nothing."""
