from ...fingerprint.machine import is_distributed

__all__ = ["is_distributed"]
