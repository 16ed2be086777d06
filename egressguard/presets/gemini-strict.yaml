version: 1
about:
  summary: >-
    Gemini's models, without tools that Google runs or content by URL. Decrypts every host. Not together with
    `gemini`.
  source: The hosts of the `gemini` preset, and the paths and request types of the Python package google-genai 3.12.
  date: 2026-12-31
  left_out: >-
    Google Search, URL context, code execution, remote MCP servers, agents, file uploads, the Live API, and
    tokens with which another program could join an interaction.
allow:
  - host: generativelanguage.googleapis.com:443
    methods: [GET, POST]
    paths:
      - /v1*/models/**
      - /v1*/cachedContents/**
      - /v1*/batches/**
      - /v1*/interactions
      - /v1*/interactions/*
      - /v1*/interactions/*/cancel
    model_api: {hosted_tools: []}
    note: Prompts go to whichever account the agent's key is for.
  - host: cloudcode-pa.googleapis.com:443
    methods: [GET, POST]
    paths: ["/v1internal*/**"]
    model_api: {hosted_tools: []}
    note: Model requests under a Google sign-in.
  - {host: oauth2.googleapis.com:443, methods: [POST], paths: [/token, /tokeninfo], note: Token renewal.}
tests:
  allow:
    - POST https://generativelanguage.googleapis.com/v1beta/models/a-model:streamGenerateContent
    - POST https://generativelanguage.googleapis.com/v1beta/interactions
    - POST https://generativelanguage.googleapis.com/v1beta/interactions/an-id/cancel
    - POST https://cloudcode-pa.googleapis.com/v1internal:streamGenerateContent
  deny:
    - https://generativelanguage.googleapis.com/v1beta/models/a-model:generateContent hosted_tool urlContext
    - https://cloudcode-pa.googleapis.com/v1internal:generateContent hosted_tool googleSearch
    - POST https://generativelanguage.googleapis.com/v1beta/interactions/an-id/auth_tokens
    - POST https://generativelanguage.googleapis.com/upload/v1beta/files
