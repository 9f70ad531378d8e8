"""Work off the UI's thread: decoding, searching, exporting, and the feed of comparisons."""
