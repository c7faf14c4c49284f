"""The CA as a running service."""
