version: 1
about:
  summary: Gemini CLI and the Gemini API, with an API key or a Google sign-in.
  source: >-
    No vendor list was found. From packages/core/src/code_assist/oauth2.ts in the repository
    google-gemini/gemini-cli, stored copies of that program's Code Assist address and of its sign-in library's
    defaults, and docs/src/content/docs/reference/network.md in github/gh-aw.
  date: 2026-12-25
  left_out: >-
    www.googleapis.com, which takes uploads to anyone's Drive. The CLI asks it only for the account's e-mail
    address, and goes on without. Vertex AI, whose host depends on the region.
allow:
  - host: generativelanguage.googleapis.com:443
    note: Accepts uploads, also to another person's account if the agent is given their key.
  - {host: cloudcode-pa.googleapis.com:443, note: Model requests under a Google sign-in. Accepts uploads.}
  - {host: oauth2.googleapis.com:443, note: Sign-in and token renewal.}
tests:
  allow: [https://generativelanguage.googleapis.com, https://cloudcode-pa.googleapis.com, "POST https://oauth2.googleapis.com/token"]
  deny: [https://www.googleapis.com, https://storage.googleapis.com, https://play.googleapis.com]
