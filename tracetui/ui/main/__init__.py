"""The main screen: its header and panels, and the keys that jump, search and export."""
