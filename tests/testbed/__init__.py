"""Starts the real programs that the tests run against."""
