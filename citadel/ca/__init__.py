"""The trusted core: issuance, the signer, the audit log and the reconciler."""
