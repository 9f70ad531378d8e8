"""ATen ops, recorded through a dispatch mode at kernel level."""
