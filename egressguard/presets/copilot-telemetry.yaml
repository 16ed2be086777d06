version: 1
about:
  summary: Copilot's analytics and experiments.
  source: >-
    GitHub's list, content/copilot/reference/copilot-allowlist-reference.md in the repository github/docs. The
    hosts under githubcopilot.com are those that other projects' allowlists name.
  date: 2026-12-25
allow:
  - {host: collector.github.com:443, note: Accepts uploads of events.}
  - {host: copilot-telemetry.githubusercontent.com:443, note: Accepts uploads of events.}
  - {host: telemetry.individual.githubcopilot.com:443, note: Accepts uploads of events.}
  - {host: telemetry.business.githubcopilot.com:443, note: Accepts uploads of events.}
  - {host: telemetry.enterprise.githubcopilot.com:443, note: Accepts uploads of events.}
  - {host: exp.enterprise.githubcopilot.com:443, note: Experiments.}
  - {host: default.exp-tas.com:443, note: Experiments.}
tests:
  allow: [https://collector.github.com, "POST https://copilot-telemetry.githubusercontent.com/telemetry", https://default.exp-tas.com]
  deny: [https://github.com]
