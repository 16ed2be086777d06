"""The operator's tools: summaries, the page, and help with writing a policy."""
