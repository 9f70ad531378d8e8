"""The words for a comparison under the `equivalent` guarantee."""
