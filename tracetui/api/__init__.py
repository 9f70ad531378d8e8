"""The public Python API. Users import it from `tracetui` itself."""
