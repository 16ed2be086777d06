version: 1
about:
  summary: Codex's usage metrics. It works without them.
  source: No vendor list was found. From codex-rs/otel/src/config.rs in the repository openai/codex.
  date: 2026-12-25
allow:
  - {host: ab.chatgpt.com:443, note: Accepts uploads of metrics.}
tests:
  allow: ["POST https://ab.chatgpt.com/otlp/v1/metrics"]
  deny: [https://chatgpt.com]
