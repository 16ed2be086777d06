# aider: egressguard aider
version: 1
command: aider
resume: --restore-chat-history
project-home: aider
# Its own settings, .aider.conf.yml, may hold keys, so they are not shared.
share: [.aider/CONVENTIONS.md]
instructions: .aider/CONVENTIONS.md
presets: [anthropic-strict, openai-strict, gemini-strict]
credentials:
  - host: api.anthropic.com
    header: x-api-key
    from_env: ANTHROPIC_API_KEY
    url_env: [ANTHROPIC_API_BASE, ANTHROPIC_BASE_URL]
    url_files: &settings [.env, .aider.conf.yml, ~/.env, ~/.aider.conf.yml, $AIDER_ENV_FILE]
  - host: api.openai.com
    from_env: OPENAI_API_KEY
    url_env: [OPENAI_BASE_URL, AIDER_OPENAI_API_BASE, OPENAI_API_BASE]
    url_files: *settings
  - host: generativelanguage.googleapis.com
    header: x-goog-api-key
    from_env: GEMINI_API_KEY
    url_env: GEMINI_API_BASE
    url_files: *settings
env:
  # Each of these would ask a host that is not a model's.
  AIDER_CHECK_UPDATE: "false"
  AIDER_ANALYTICS: "false"
  AIDER_SHOW_RELEASE_NOTES: "false"
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
files:
  .aider.conf.yml: "read: [~/.aider/CONVENTIONS.md]"
  # Without a fresh list here it fetches one from GitHub. With this one it uses the list that it came with.
  .aider/caches/model_prices_and_context_window.json: '{"none": {}}'
