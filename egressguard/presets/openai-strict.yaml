version: 1
about:
  summary: >-
    OpenAI's models, without tools that OpenAI runs or content by URL. Decrypts every host. Not together with
    `openai`.
  source: The hosts of the `openai` preset, and the paths and request types of the Python package openai 3.77.
  date: 2026-12-31
  left_out: >-
    Web search, so turn it off in Codex. Code execution, remote MCP servers, stored prompts, file uploads,
    batches, and WebSockets, whose messages are not judged.
allow:
  - host: api.openai.com:443
    methods: [GET, POST]
    paths: ["/v1/responses/**", /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/moderations, "/v1/models/**"]
    model_api: {hosted_tools: []}
    note: Prompts go to whichever account the agent's key is for.
  - host: chatgpt.com:443
    methods: [GET, POST]
    paths: ["/backend-api/codex/responses/**", /backend-api/codex/models]
    model_api: {hosted_tools: []}
    note: Model requests under a ChatGPT sign-in.
  - host: chatgpt.com:443
    methods: [GET]
    paths:
      - /backend-api/wham/accounts/check
      - /backend-api/wham/config/bundle
      - /backend-api/wham/settings/user
      - /backend-api/wham/usage
      - /backend-api/wham/rate-limit-reset-credits
    note: The account, its settings and its limits, which Codex reads as it starts.
  - host: auth.openai.com:443
    methods: [POST]
    paths: [/oauth/token, /oauth/revoke, /api/accounts/deviceauth/usercode, /api/accounts/deviceauth/token]
    note: Signing in with a device code, and signing out.
tests:
  allow:
    - POST https://api.openai.com/v1/responses
    - POST https://chatgpt.com/backend-api/codex/responses
    - https://chatgpt.com/backend-api/wham/accounts/check
    - POST https://auth.openai.com/oauth/revoke
  deny:
    - https://api.openai.com/v1/responses hosted_tool web_search
    - https://chatgpt.com/backend-api/codex/responses hosted_tool mcp
    - wss://api.openai.com/v1/responses
    - POST https://api.openai.com/v1/files
    - POST https://chatgpt.com/backend-api/wham/tasks
