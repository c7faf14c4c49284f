"""`citadel explain` and `citadel doctor`: why a pod would be refused, and whether the mesh and the CA agree."""
