version: 1
about:
  summary: >-
    The Claude API's messages, without tools that Anthropic runs or content by URL. Decrypts every host. Not
    together with `anthropic`.
  source: The hosts of the `anthropic` preset, and the paths and request types of the Python package anthropic 2.25.
  date: 2026-12-31
  left_out: Web search and fetch, code execution, remote MCP servers, managed agents, file uploads, and claude.ai.
allow:
  - host: api.anthropic.com:443
    methods: [POST]
    paths: ["/v1/messages/**"]
    model_api: {hosted_tools: []}
    note: Prompts go to whichever account the agent's key is for.
  - {host: api.anthropic.com:443, methods: [GET, HEAD], model_api: {hosted_tools: []}}
  - {host: platform.claude.com:443, methods: [GET, POST], paths: ["/v1/oauth/*", /v1/oauth/token/revoke], note: Signing in and out.}
  - {host: downloads.claude.ai:443, methods: [GET, HEAD], note: Installer and updates.}
tests:
  allow:
    - POST https://api.anthropic.com/v1/messages
    - POST https://api.anthropic.com/v1/messages/batches
    - https://api.anthropic.com/v1/models
    - POST https://platform.claude.com/v1/oauth/token/revoke
  deny:
    - https://api.anthropic.com/v1/messages hosted_tool web_fetch_20250910
    - https://api.anthropic.com/v1/messages remote_url
    - POST https://api.anthropic.com/v1/files
    - POST https://api.anthropic.com/v1/sessions
    - POST https://api.anthropic.com/api/oauth/claude_cli/create_api_key
    - https://claude.ai
