"""What istiod stops writing when its CA is off: the roots, the CRLs and its own certificate."""
