"""`egressguard verify`: from inside any sandbox, check that the proxy is the only way out.

It is exported as one file for other people's images, so it keeps to the standard library of Python 3.9
and to the modules that `export.py` packs.
"""
