# Gemini CLI: egressguard gemini
version: 1
command: gemini
project-home: gemini
share: [.gemini/GEMINI.md, .gemini/commands, .gemini/skills, .agents/skills]
instructions: .gemini/GEMINI.md
presets: [gemini-strict]
credentials:
  - {host: generativelanguage.googleapis.com, header: x-goog-api-key, from_env: GEMINI_API_KEY}
env:
  # The jail has no browser, so signing in prints a link and asks for a code.
  NO_BROWSER: "true"
files:
  .gemini/settings.json: '{"privacy": {"usageStatisticsEnabled": false}}'
