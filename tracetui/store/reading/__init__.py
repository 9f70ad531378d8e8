"""Opens a trace, whole, damaged or still growing, and decodes its steps on demand."""
