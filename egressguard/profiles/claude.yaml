# Claude Code: egressguard run --profile claude -- claude
version: 1
home: claude
presets: [anthropic-strict]
credentials:
  - {host: api.anthropic.com, header: x-api-key, from_env: ANTHROPIC_API_KEY}
env:
  # No telemetry, whose hosts would be refused, and no update of a program that is read-only here.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
