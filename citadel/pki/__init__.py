"""Identities, keys and certificates. Values in, values out: no I/O and no clock."""
