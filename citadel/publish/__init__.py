"""Publishes what istiod stops writing when its CA is off: the roots, the CRLs and istiod's own certificate."""
