# Claude Code: egressguard claude
version: 1
command: claude
project-home: claude
share: [.claude/CLAUDE.md, .claude/rules, .claude/skills, .claude/commands, .claude/agents, .claude/output-styles]
instructions: .claude/CLAUDE.md
presets: [anthropic-strict]
credentials:
  - {host: api.anthropic.com, header: x-api-key, from_env: ANTHROPIC_API_KEY}
logins:
  claude:
    token_url: https://platform.claude.com/v1/oauth/token
    revoke_url: https://platform.claude.com/v1/oauth/token/revoke
    hosts: [api.anthropic.com, mcp-proxy.anthropic.com]
sign_in:
  command: claude auth login
  file: .claude/.credentials.json
  files:
    # Its first-run screens would ask for another sign-in.
    .claude.json: '{"hasCompletedOnboarding": true}'
deny:
  - {host: api.anthropic.com, paths: [/api/oauth/claude_cli/create_api_key], note: It hands out a lasting key.}
env:
  # No telemetry, whose hosts would be refused, and no update of a program that is read-only here.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
