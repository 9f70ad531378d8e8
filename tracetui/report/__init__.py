"""All wording of a result, and its text, Markdown, HTML and JSON forms."""
