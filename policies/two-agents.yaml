# Two agents with different lists, told apart by the socket that each sandbox is given:
#   egressguard serve --policy policies/two-agents.yaml \
#     --listen builder=unix:builder/proxy.sock --listen researcher=unix:researcher/proxy.sock
# There is no `default` client, so any other caller is refused.
version: 1

# For both.
allow:
  - llm.example.com
deny:
  - paste.example.org

clients:
  builder:
    from: ["listener:builder"]
    allow:
      - packages.example.com
    tests:
      allow: [https://llm.example.com, https://packages.example.com]
      deny: [https://docs.example.org]

  researcher:
    from: ["listener:researcher"]
    allow:
      - "*.example.org"
    tests:
      allow: [https://llm.example.com, https://docs.example.org]
      deny: [https://packages.example.com, https://paste.example.org]
