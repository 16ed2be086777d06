"""`egressguard verify`: from inside any sandbox, check that the proxy is the only way out.

It is exported as one file for other people's images, so it uses only the standard library of Python 3.9
and the `relay` package.
"""
