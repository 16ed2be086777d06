# A git host that can be cloned and fetched from, but not pushed to.
# `methods` and `paths` make the guard decrypt this host, so the sandbox needs the CA (docs/clients.md).
# The paths fit repositories named OWNER/NAME. For deeper names, write /**/ in place of /*/*/.
version: 1

allow:
  - host: git.example.com
    ports: [443]
    methods: [GET]
    paths: ["/*/*/info/refs"]

  # A fetch is a POST too, so `methods: [GET]` alone would stop clones. A push goes to git-receive-pack.
  - host: git.example.com
    ports: [443]
    methods: [POST]
    paths: ["/*/*/git-upload-pack"]

tests:
  allow:
    - GET https://git.example.com/acme/widget.git/info/refs
    - POST https://git.example.com/acme/widget.git/git-upload-pack
  deny:
    - POST https://git.example.com/acme/widget.git/git-receive-pack
    - POST https://git.example.com/api/gists
    - git.example.com:22        # a push over ssh cannot be told from a fetch
