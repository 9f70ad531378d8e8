"""From tensors and values to readings: a digest, a type, and a link to what wrote it."""
