"""What only the ranks together can tell."""
