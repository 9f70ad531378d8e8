"""Which file a rank and an attempt get, under any launcher."""
