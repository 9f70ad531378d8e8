"""One step of one rank: pair its records, and follow each difference to its origin."""
