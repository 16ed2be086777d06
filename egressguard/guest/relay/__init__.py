"""The sandbox's side of the way out. It is untrusted: it holds no policy, and only talks to the guard.

`links` passes connections on. Only `first_request` reads a request, to add a token or keep it `local`.
With capture, `redirect` has the kernel send every outside connection to the relay, `names` answers look-ups
with stand-in addresses, and `capture` turns the two into a CONNECT.

This package is exported as one file for other images: standard library only, and Python 3.9 or later.
"""
