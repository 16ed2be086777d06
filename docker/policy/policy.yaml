# What the agent may reach. A saved change applies while it runs. docs/policy.md has every key.
version: 1
allow:
  - example.com
tests:
  allow: [https://example.com]
  deny: [https://example.org]
