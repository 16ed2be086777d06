"""Readers and writers of HTTP/1, SOCKS5 and the ClientHello, and the text of refusals. They do no I/O."""
