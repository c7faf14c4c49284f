"""The commands. Each parses its flags, calls the package of its subject, and prints."""
