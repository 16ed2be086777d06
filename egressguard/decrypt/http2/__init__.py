"""HTTP/2, which the guard speaks only inside TLS that it decrypts."""
