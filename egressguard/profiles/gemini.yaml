# Gemini CLI: egressguard gemini
version: 1
command: gemini
resume: --resume latest
project-home: gemini
share: [.gemini/GEMINI.md, .gemini/commands, .gemini/skills, .agents/skills]
instructions: .gemini/GEMINI.md
presets: [gemini-strict]
credentials:
  - host: generativelanguage.googleapis.com
    header: x-goog-api-key
    from_env: GEMINI_API_KEY
    url_env: GOOGLE_GEMINI_BASE_URL
    url_files: [.gemini/.env, .env, ~/.gemini/.env, ~/.env]
logins:
  google:
    token_url: https://oauth2.googleapis.com/token
    hosts: [cloudcode-pa.googleapis.com, oauth2.googleapis.com, www.googleapis.com]
# It has no command that only signs in, so leave it with /quit afterwards.
sign_in: {command: gemini, file: .gemini/oauth_creds.json}
env:
  # The jail has no browser, so signing in prints a link and asks for a code.
  - NO_BROWSER=true
  # Without these, prompts that are meant for another endpoint would go to the usual one.
  - [GOOGLE_GENAI_USE_VERTEXAI, GOOGLE_VERTEX_BASE_URL, CODE_ASSIST_ENDPOINT]
files:
  .gemini/settings.json: '{"privacy": {"usageStatisticsEnabled": false}}'
