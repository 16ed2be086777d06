version: 1
about:
  summary: >-
    GitHub, to fetch, download and run GraphQL queries, so that `gh` can read. Add the refs and mutations that you
    mean to allow. Decrypts every host. Not together with `github`.
  source: The hosts of the `github-readonly` preset. The rules are ours.
  date: 2026-12-25
  left_out: Every push, every mutation, every write to the REST API, and SSH.
allow:
  - {host: github.com:443, git: {}, note: "Accepts uploads, but only as the list of objects that a fetch wants."}
  - {host: github.com:443, methods: [GET, HEAD], note: "A repository's owner can count visits, which is a slow way out."}
  - host: github.com:443
    methods: [POST]
    paths: ["/*/*/info/lfs/objects/batch"]
    note: Accepts uploads, but only as the list of large files that a checkout wants.
  - {host: api.github.com:443, graphql: {path: /graphql}, note: Queries only.}
  - {host: api.github.com:443, methods: [GET, HEAD]}
  - {host: codeload.github.com:443, methods: [GET, HEAD], note: Archives.}
  - {host: raw.githubusercontent.com:443, methods: [GET, HEAD], note: Single files.}
  - {host: release-assets.githubusercontent.com:443, methods: [GET, HEAD], note: Release files.}
  - {host: objects.githubusercontent.com:443, methods: [GET, HEAD], note: Release files.}
  - {host: github-cloud.githubusercontent.com:443, methods: [GET, HEAD], note: Git LFS downloads.}
tests:
  allow:
    - POST https://github.com/acme/app.git/info/lfs/objects/batch
    - https://github.com/acme/app fetch
    - https://api.github.com/graphql query
    - https://api.github.com/repos/acme/app/issues
  deny:
    - https://github.com/acme/app push refs/heads/main
    - https://api.github.com/graphql mutation addComment
    - POST https://api.github.com/gists
    - POST https://github.com/acme/app.git/info/lfs/locks
    - https://github-cloud.s3.amazonaws.com
    - https://uploads.github.com
    - github.com:22
