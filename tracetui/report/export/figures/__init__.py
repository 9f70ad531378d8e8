"""The figures of the HTML page, as inline SVG."""
