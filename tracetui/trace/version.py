"""The release, kept in the store because the recorder and the viewer both import it."""

VERSION = "0.1.0"
