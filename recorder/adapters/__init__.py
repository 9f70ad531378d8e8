"""What the recorder knows of each training library."""
