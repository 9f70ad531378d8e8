"""The release, kept here because the recorder and the viewer both import it."""

VERSION = "0.1.0"
