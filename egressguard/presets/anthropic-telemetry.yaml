version: 1
about:
  summary: Claude Code's usage events and error reports. It works without them.
  source: >-
    Anthropic's table of network access requirements, code.claude.com/docs/en/network-config, read in a
    stored copy of its Italian edition.
  date: 2026-12-25
allow:
  - {host: http-intake.logs.us5.datadoghq.com:443, note: Accepts uploads for any Datadog customer.}
  - {host: browser-intake-us5-datadoghq.com:443, note: Accepts uploads for any Datadog customer.}
tests:
  allow: ["POST https://http-intake.logs.us5.datadoghq.com/api/v2/logs", https://browser-intake-us5-datadoghq.com]
  deny: [https://app.datadoghq.com, https://api.anthropic.com]
