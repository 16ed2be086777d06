"""Looking into traffic: TLS, the CA, HTTP/2, credentials, secrets and the readers of operations."""
