"""What the operator sets up outside the policy: settings, limits, folders, secrets and trust."""
