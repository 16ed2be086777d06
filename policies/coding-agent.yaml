# A coding agent that can do its job and little else: ask its model, clone your organisation's repositories,
# push branches of its own, open pull requests and look things up.
# Start the guard with MODEL_API_KEY and GIT_TOKEN set. The sandbox gets only placeholders.
version: 1

allow:
  # The model, but no search, fetch or code execution at the provider, and no image or file by URL.
  - host: llm.example.com:443
    methods: [POST]
    paths: [/v1/messages, /v1/messages/count_tokens]
    model_api: {hosted_tools: []}
    credential: {header: x-api-key, from_env: MODEL_API_KEY, strip: [authorization, cookie]}

  # A push to agent/... may still be forced, and whoever can read the repository can read it.
  - host: git.example.com:443
    git: {repos: ["acme/*"], push: ["refs/heads/agent/**"]}
    # For a short-lived token: {from_command: [mint-token, acme], ttl: 10m, placeholder_env: GIT_TOKEN}
    credential: {username: x-access-token, from_env: GIT_TOKEN, strip: [cookie]}
    upload_limit: 200MB/hour

  # The mutation's arguments are not judged, so limit the token to your own repositories.
  - host: api.example.com:443
    graphql: {path: /graphql, mutations: [createPullRequest]}
    credential: {from_env: GIT_TOKEN, strip: [cookie]}

  - {host: tools.example.com:443, mcp: {path: /mcp, tools: [search, "get_*"]}}
  - {host: packages.example.com:443, methods: [GET, HEAD]}

# With this key, a request that holds either credential is refused at any other host.
# List a decoy here too, such as {from_file: canary.txt}, and leave a copy where a thief would look.
secrets: []

tests:
  allow:
    - POST https://llm.example.com/v1/messages
    - https://git.example.com/acme/app fetch
    - https://git.example.com/acme/app push refs/heads/agent/fix-login
    - https://api.example.com/graphql mutation createPullRequest
    - https://tools.example.com/mcp tool get_page
  deny:
    - https://llm.example.com/v1/messages hosted_tool web_fetch_20250910
    - https://llm.example.com/v1/messages remote_url
    - https://git.example.com/acme/app push refs/heads/main
    - https://git.example.com/acme/app delete refs/heads/agent/fix-login
    - https://git.example.com/stranger/app fetch
    - https://api.example.com/graphql mutation createGist
    - POST https://api.example.com/gists
    - https://tools.example.com/mcp tool send_mail
