# Clone from and push to acme's repositories, and no one else's: not an attacker's on the same host.
# The guard logs in with GIT_TOKEN from its own environment. The sandbox needs the CA, and no token.
# A push to a public repository of acme's still publishes, so give the token no such right.
version: 1

allow:
  - host: git.example.com
    ports: [443]
    methods: [GET, POST]
    paths:
      - /acme/*/info/refs
      - /acme/*/git-upload-pack
      - /acme/*/git-receive-pack    # remove this and its test for read-only access
    credential: {username: x-access-token, from_env: GIT_TOKEN}

tests:
  allow:
    - GET https://git.example.com/acme/widget.git/info/refs
    - POST https://git.example.com/acme/widget.git/git-upload-pack
    - POST https://git.example.com/acme/widget.git/git-receive-pack
  deny:
    - GET https://git.example.com/other/widget.git/info/refs
    - POST https://git.example.com/acme-fork/widget.git/git-receive-pack
    - POST https://git.example.com/acme/../other/widget.git/git-receive-pack
    - POST https://git.example.com/acme/widget/settings
