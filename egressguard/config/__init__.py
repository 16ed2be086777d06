"""What the operator sets up outside the policy: settings, limits, folders and trusted certificates."""
