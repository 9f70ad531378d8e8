"""From the ranks' results to the verdict, and what is said beside it."""
