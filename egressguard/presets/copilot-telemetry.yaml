version: 1
about:
  summary: Copilot's analytics and experiments.
  source: GitHub's list, content/copilot/reference/copilot-allowlist-reference.md in the repository github/docs.
  date: 2026-12-25
allow:
  - {host: collector.github.com:443, note: Accepts uploads of events.}
  - {host: copilot-telemetry.githubusercontent.com:443, note: Accepts uploads of events.}
  - {host: default.exp-tas.com:443, note: Experiments.}
tests:
  allow: [https://collector.github.com, "POST https://copilot-telemetry.githubusercontent.com/telemetry", https://default.exp-tas.com]
  deny: [https://github.com]
