"""Which key signs and which roots are trusted."""
