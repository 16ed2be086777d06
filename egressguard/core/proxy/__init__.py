"""A connection from a sandbox: reading what it asks for, asking the gate, and carrying what is granted."""
