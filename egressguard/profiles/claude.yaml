# Claude Code: egressguard claude
version: 1
command: claude
resume: --continue
project-home: claude
share: [.claude/CLAUDE.md, .claude/rules, .claude/skills, .claude/commands, .claude/agents, .claude/output-styles]
share_from: {.claude: CLAUDE_CONFIG_DIR}
instructions: .claude/CLAUDE.md
presets: [anthropic-strict]
credentials:
  - &key
    host: api.anthropic.com
    header: x-api-key
    from_env: ANTHROPIC_API_KEY
    url_env: ANTHROPIC_BASE_URL
    url_files:
      - ~/.claude/settings.json
      - $CLAUDE_CONFIG_DIR/settings.json
      - .claude/settings.json
      - .claude/settings.local.json
      - /etc/claude-code/managed-settings.json
  - {<<: *key, header: Authorization, from_env: ANTHROPIC_AUTH_TOKEN}
logins:
  claude:
    token_url: https://platform.claude.com/v1/oauth/token
    revoke_url: https://platform.claude.com/v1/oauth/token/revoke
    hosts: [api.anthropic.com, mcp-proxy.anthropic.com]
sign_in:
  command: claude auth login
  file: .claude/.credentials.json
  files:
    # Otherwise each project would begin with the screens for a new user.
    .claude.json: '{"hasCompletedOnboarding": true}'
deny:
  - {host: api.anthropic.com, paths: [/api/oauth/claude_cli/create_api_key], note: It hands out a lasting key.}
env:
  # No telemetry, whose hosts would be refused, and no update of a program that is read-only here.
  - CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
  # It would clone a repository from GitHub at its first start.
  - CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
  # Without these, prompts that are meant for a cloud's own endpoint would go to Anthropic.
  - [CLAUDE_CODE_USE_BEDROCK, CLAUDE_CODE_USE_VERTEX, CLAUDE_CODE_USE_FOUNDRY]
  # A gateway has its own names for models.
  - [ANTHROPIC_MODEL, ANTHROPIC_DEFAULT_OPUS_MODEL, ANTHROPIC_DEFAULT_SONNET_MODEL, ANTHROPIC_DEFAULT_HAIKU_MODEL]
