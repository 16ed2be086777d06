"""Package indexes: finding the date of each release, and hiding the releases that may not be fetched.

Hiding only steers a resolver to a release that passes. What enforces the policy is the decision on each
download, so a fault in rewriting an index opens nothing.
"""
