"""Who may call: the certificate, secrets and tokens."""
