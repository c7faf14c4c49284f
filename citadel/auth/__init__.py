"""Who is calling, and which identity it may have."""
