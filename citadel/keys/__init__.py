"""Private CA keys, in the trust state or in an HSM. Only the signer in `ca/` uses them."""
