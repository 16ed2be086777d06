version: 1
about:
  summary: GitHub over HTTPS, to read and to write. An agent can push to any account whose token it is given.
  source: >-
    GitHub's lists in the repository github/docs, data/reusables/actions/runner-essential-communications.md
    and content/copilot/reference/copilot-allowlist-reference.md.
  date: 2026-12-25
  left_out: SSH, Packages, Actions and Pages.
allow:
  # These two say `override` so that they combine with `copilot`, which opens a few paths on them. The
  # others do not, so that listing `github-readonly` as well is an error and never a silent loosening.
  - {host: github.com:443, override: true, note: "Accepts uploads: pushes, issues and comments."}
  - {host: api.github.com:443, override: true, note: "Accepts uploads: files, gists, issues and comments."}
  - {host: uploads.github.com:443, note: Accepts uploads of release files.}
  - {host: lfs.github.com:443, note: Git LFS. Accepts uploads.}
  - {host: github-cloud.s3.amazonaws.com:443, note: Git LFS. Accepts uploads.}
  - {host: github-cloud.githubusercontent.com:443, note: Git LFS downloads.}
  - {host: codeload.github.com:443, note: Archives.}
  - {host: raw.githubusercontent.com:443, note: Single files.}
  - {host: release-assets.githubusercontent.com:443, note: Release files.}
  - {host: objects.githubusercontent.com:443, note: Release files.}
tests:
  allow:
    - POST https://github.com/acme/app.git/git-receive-pack
    - POST https://api.github.com/graphql
    - https://codeload.github.com/acme/app/zip/main
    - https://raw.githubusercontent.com/acme/app/main/README.md
  deny: [github.com:22, https://gist.github.com, https://acme.github.io, https://acme.s3.amazonaws.com]
