"""Tools for writing a policy and reviewing a log. Nothing that enforces the policy imports them."""
