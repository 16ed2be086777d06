version: 1
about:
  summary: Claude Code and the Claude API, with sign-in and updates.
  source: >-
    Anthropic's table of network access requirements, code.claude.com/docs/en/network-config, read in a
    stored copy of its Italian edition.
  date: 2026-12-25
  left_out: >-
    mcp-proxy.anthropic.com (connectors reach whatever the account is connected to), storage.googleapis.com
    (anyone's buckets), the browser bridge, artifacts, and GitHub.
allow:
  - host: api.anthropic.com:443
    note: Accepts uploads, also to another person's account if the agent is given their key. Carries some telemetry.
  - {host: claude.ai:443, note: "Sign-in. Accepts uploads: it is also the chat application."}
  - {host: claude.com:443, note: Sign-in starts here.}
  - {host: platform.claude.com:443, note: "Sign-in and token renewal. Accepts uploads: it is also the console."}
  - {host: downloads.claude.ai:443, note: Installer and updates.}
  - {host: code.claude.com:443, note: Documentation.}
tests:
  allow: ["POST https://api.anthropic.com/v1/messages", https://platform.claude.com, https://downloads.claude.ai]
  deny: [https://mcp-proxy.anthropic.com, https://storage.googleapis.com, https://browser-intake-us5-datadoghq.com]
