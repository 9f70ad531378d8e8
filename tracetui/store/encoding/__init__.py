"""Each kind of chunk, to and from its bytes."""
