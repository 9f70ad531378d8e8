"""What every screen is built from: glyphs, fitted lines, text widgets, pages and the footer."""
