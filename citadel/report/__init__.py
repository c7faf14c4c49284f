"""What operators are told about the state. Nothing here is stored, and nothing here does I/O."""
