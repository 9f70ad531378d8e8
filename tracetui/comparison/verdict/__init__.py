"""From the ranks' steps to the verdict, with its coverage, problems and notes."""
