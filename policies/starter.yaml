# What is not listed here is refused. A running guard applies a saved change within two seconds.
# Try a change first: egressguard check --policy policies/starter.yaml https://example.com
version: 1

allow:
  - example.com                 # this name only, on ports 80 and 443
  - "*.example.org"             # any name under it, but not example.org itself
  - example.net:8443            # this port only

# `deny` always wins, and covers subdomains.
deny:
  - paste.example.org

# Run at every load. A policy that lets a `deny` test through is not loaded.
tests:
  allow:
    - https://example.com
    - https://docs.example.org
  deny:
    - https://www.example.com
    - https://paste.example.org
    - http://169.254.169.254/   # cloud metadata
