"""The text of the pane, about the row under the cursor."""
