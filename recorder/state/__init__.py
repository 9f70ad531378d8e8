"""The run's models, the names of their modules, and the state that they hold."""
