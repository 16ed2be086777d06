# Codex: egressguard codex
version: 1
command: codex
resume: resume --last
project-home: codex
share: [.codex/AGENTS.override.md, .codex/AGENTS.md, .codex/prompts, .codex/skills, .agents/skills]
share_from: {.codex: CODEX_HOME}
instructions: [.codex/AGENTS.override.md, .codex/AGENTS.md]
presets: [openai-strict]
# It looks for announcements there at each start, and has no setting to stop that.
unasked: raw.githubusercontent.com
credentials:
  - host: api.openai.com
    from_env: OPENAI_API_KEY
    url_env: OPENAI_BASE_URL
    url_args: [-c, 'model_providers.openai-https.base_url="{url}"']
    url_files: [~/.codex/config.toml, $CODEX_HOME/config.toml]
    url_keys: model_provider
    files:
      .codex/auth.json: '{"OPENAI_API_KEY": "egressguard-placeholder"}'
logins:
  # Codex can exchange its ID token for a lasting key. It gets none, since that stand-in is not swapped back.
  chatgpt:
    token_url: https://auth.openai.com/oauth/token
    revoke_url: https://auth.openai.com/oauth/revoke
    hosts: [chatgpt.com]
sign_in: {command: codex login --device-auth, file: .codex/auth.json}
files:
  .codex/config.toml: |
    # The jail is the sandbox. Codex's own needs user namespaces, which the jail refuses.
    sandbox_mode = "danger-full-access"
    # It would run at OpenAI, where no policy applies.
    web_search = "disabled"
    check_for_update_on_startup = false
    # The built-in provider first tries a WebSocket, whose messages the guard cannot judge.
    model_provider = "openai-https"

    [model_providers.openai-https]
    name = "OpenAI"
    requires_openai_auth = true
    supports_websockets = false

    # They are fetched from GitHub at each start.
    [features]
    plugins = false
    # ChatGPT's connectors would act at OpenAI, where no policy applies.
    apps = false

    [analytics]
    enabled = false
