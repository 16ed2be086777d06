"""The guard as a mitmproxy addon. Nothing else imports mitmproxy."""
