"""Compare traces of two training runs. This package never imports torch."""
