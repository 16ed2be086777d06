"""Logins: OAuth tokens stay in the state folder, and the sandbox holds stand-ins for them."""
