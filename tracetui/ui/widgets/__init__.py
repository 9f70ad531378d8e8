"""What every screen is built from: glyphs, fitted lines, text widgets and the footer."""
