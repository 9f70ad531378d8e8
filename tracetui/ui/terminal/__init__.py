"""Output to the terminal: few bytes, and only characters that it can show."""
