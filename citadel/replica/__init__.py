"""The jobs that a replica runs in the background: keeping in step with the state, and what feeds it."""
