version: 1
about:
  summary: Gemini CLI's usage statistics. It works without them.
  source: No vendor list was found. From stored copies of clearcut-logger.ts of google-gemini/gemini-cli.
  date: 2026-12-25
allow:
  - {host: play.googleapis.com:443, note: Accepts uploads of events.}
tests:
  allow: ["POST https://play.googleapis.com/log"]
  deny: [https://www.googleapis.com]
