"""What the pane says about the row under the cursor."""
