version: 1
about:
  summary: Codex and the OpenAI API, with an API key or a ChatGPT sign-in.
  source: >-
    No vendor list was found. From codex-rs/model-provider-info/src/lib.rs in the repository openai/codex,
    and docs/src/content/docs/reference/network.md in github/gh-aw.
  date: 2026-12-25
allow:
  - host: api.openai.com:443
    note: Accepts uploads, also to another person's account if the agent is given their key.
  - {host: auth.openai.com:443, note: Sign-in and token renewal.}
  - host: chatgpt.com:443
    note: "Model requests under a ChatGPT sign-in. Accepts uploads: it is also the chat application."
tests:
  allow: ["POST https://api.openai.com/v1/responses", https://auth.openai.com, wss://chatgpt.com/backend-api/codex]
  deny: [https://ab.chatgpt.com, https://community.openai.com]
