"""What is revoked, the CRLs that say so, and who may be given them."""
