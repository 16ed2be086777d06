"""The addon and its layers. Nothing else imports mitmproxy."""
