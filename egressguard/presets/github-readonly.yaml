version: 1
about:
  summary: GitHub, to clone, fetch and download only. Decrypts every host. Not together with `github`.
  source: >-
    GitHub's lists in the repository github/docs, data/reusables/actions/runner-essential-communications.md
    and content/copilot/reference/copilot-allowlist-reference.md. The methods and paths are ours.
  date: 2026-12-25
  left_out: GraphQL, which much of `gh` uses, since its reads and writes are the same POST. SSH.
allow:
  - {host: github.com:443, methods: [GET, HEAD], note: "A repository's owner can count visits, which is a slow way out."}
  - host: github.com:443
    methods: [POST]
    paths: ["/*/*/git-upload-pack", "/*/*/info/lfs/objects/batch"]
    note: Accepts uploads, but only as the list of objects that a fetch wants.
  - {host: api.github.com:443, methods: [GET, HEAD]}
  - {host: codeload.github.com:443, methods: [GET, HEAD], note: Archives.}
  - {host: raw.githubusercontent.com:443, methods: [GET, HEAD], note: Single files.}
  - {host: release-assets.githubusercontent.com:443, methods: [GET, HEAD], note: Release files.}
  - {host: objects.githubusercontent.com:443, methods: [GET, HEAD], note: Release files.}
  - {host: github-cloud.githubusercontent.com:443, methods: [GET, HEAD], note: Git LFS downloads.}
tests:
  allow:
    - https://github.com/acme/app.git/info/refs?service=git-upload-pack
    - POST https://github.com/acme/app.git/git-upload-pack
    - https://api.github.com/repos/acme/app/issues
    - https://codeload.github.com/acme/app/zip/main
  deny:
    - POST https://github.com/acme/app.git/git-receive-pack
    - POST https://api.github.com/gists
    - POST https://api.github.com/graphql
    - PUT https://api.github.com/repos/acme/app/contents/x
    - https://uploads.github.com
    - https://github-cloud.s3.amazonaws.com
    - github.com:22
