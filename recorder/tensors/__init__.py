"""From tensors and values to slots: a digest, a type, and a link to what wrote it."""
