"""Authentication: who is calling, and which identity it may have. Start at `authenticator.py`."""
