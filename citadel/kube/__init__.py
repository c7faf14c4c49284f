"""A small Kubernetes client: requests, credentials, an informer and leader election."""
