"""Traces in, one result model out."""
