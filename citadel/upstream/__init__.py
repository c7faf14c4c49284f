"""The CAs that Citadel can ask for its intermediate: Vault, cert-manager, or a command."""
