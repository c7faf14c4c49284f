"""Decides which key signs and which roots are trusted. It is pure: no I/O, no clock and no signing."""
