# Claude Code: egressguard claude
version: 1
command: claude
project-home: claude
share: [.claude/CLAUDE.md, .claude/rules, .claude/skills, .claude/commands, .claude/agents, .claude/output-styles]
instructions: .claude/CLAUDE.md
presets: [anthropic-strict]
credentials:
  - {host: api.anthropic.com, header: x-api-key, from_env: ANTHROPIC_API_KEY}
env:
  # No telemetry, whose hosts would be refused, and no update of a program that is read-only here.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
