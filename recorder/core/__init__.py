"""What every probe and adapter builds on: the session, loop state, patches, steps and updates."""
