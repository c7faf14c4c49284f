"""Where the trust state and CA files are kept: a folder, or a Secret."""
