"""SPIFFE federation: this mesh's bundle endpoint, and the following of partners' endpoints."""
