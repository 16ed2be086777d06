version: 1
about:
  summary: GitHub Copilot. Of GitHub itself, only sign-in. Decrypts github.com and api.github.com.
  source: >-
    GitHub's list, content/copilot/reference/copilot-allowlist-reference.md in the repository github/docs. Its
    wildcard takes in telemetry, so the hosts under it are those that other projects' allowlists name.
  date: 2026-12-25
  left_out: Other hosts under githubcopilot.com, enterprise sign-in paths, ghe.com, Copilot's web pages and usage reports.
allow:
  - host: api.githubcopilot.com:443
    note: &models Model requests. Accepts uploads. Tools that GitHub runs here can write to repositories, whatever else the policy says.
  - {host: api.individual.githubcopilot.com:443, note: *models}
  - {host: api.business.githubcopilot.com:443, note: *models}
  - {host: api.enterprise.githubcopilot.com:443, note: *models}
  - {host: proxy.individual.githubcopilot.com:443, note: Suggestions. Accepts uploads.}
  - {host: proxy.business.githubcopilot.com:443, note: Suggestions. Accepts uploads.}
  - {host: proxy.enterprise.githubcopilot.com:443, note: Suggestions. Accepts uploads.}
  - {host: copilot-proxy.githubusercontent.com:443, note: Suggestions. Accepts uploads.}
  - {host: origin-tracker.githubusercontent.com:443, note: Suggestions. Accepts uploads.}
  - {host: github.com:443, methods: [GET, POST], paths: ["/login/**"], note: Sign-in.}
  - {host: api.github.com:443, methods: [GET], paths: [/user], note: Who is signed in.}
  - {host: api.github.com:443, methods: [GET, POST], paths: ["/copilot_internal/**"], note: Copilot's tokens and settings.}
tests:
  allow:
    - POST https://api.githubcopilot.com/chat/completions
    - https://api.business.githubcopilot.com
    - POST https://github.com/login/device/code
    - https://api.github.com/user
    - https://api.github.com/copilot_internal/user
  deny:
    - POST https://github.com/acme/app.git/git-receive-pack
    - POST https://api.github.com/gists
    - PATCH https://api.github.com/user
    - https://collector.github.com
    - https://telemetry.enterprise.githubcopilot.com
