"""Keeps one workload supplied with a certificate: over SDS, over the SPIFFE Workload API, and as files."""
