# AGENT_IMAGE=my-agent docker compose -f addon.yaml up -d
#
# The guard as a mitmproxy addon, in front of an agent that has HTTPS_PROXY and no other network.
# The policy, the log and the metrics are where compose.yaml has them.
#
# agent --HTTPS_PROXY--> relay --Unix socket--> mitmdump --> the hosts in policy/policy.yaml

services:
  agent:
    extends: {file: compose.yaml, service: agent}
    env_file: !reset []
    environment:
      HTTPS_PROXY: http://127.0.0.1:3128
      # Otherwise Docker fills these in from its own `proxies` setting, with that proxy's password.
      https_proxy: http://127.0.0.1:3128
      HTTP_PROXY: http://127.0.0.1:3128
      http_proxy: http://127.0.0.1:3128
      NO_PROXY: localhost,127.0.0.1,::1
      no_proxy: localhost,127.0.0.1,::1

  network:
    extends: {file: compose.yaml, service: network}

  relay:
    extends: {file: compose.yaml, service: relay}
    command: [relay]
    user: !reset null
    cap_add: !reset []

  ready:
    extends: {file: compose.yaml, service: ready}

  guard:
    extends: {file: compose.yaml, service: guard}
    # mitmproxy listens only on TCP, so a relay beside it provides the socket.
    entrypoint: [sh, -ec]
    command:
      - >-
        exec egressguard relay --publish /run/egressguard/proxy.sock:8080 --
        mitmdump -s "$$(egressguard addon)" --listen-host 127.0.0.1 --quiet
        --set confdir=/var/lib/egressguard/mitmproxy
        --set egressguard_policy=/etc/egressguard/policy.yaml
        --set egressguard_log=/var/log/egressguard/decisions.jsonl
        --set egressguard_state=/var/lib/egressguard
        --set egressguard_store=/var/lib/egressguard/budgets.db
        --set egressguard_admin=0.0.0.0:9750
        --set egressguard_admin_host=guard
        --set egressguard_always_bundle=true

  setup:
    extends: {file: compose.yaml, service: setup}

networks:
  services:
    internal: true
    # The host takes no address on this network, so its own servers are out of reach too.
    driver_opts: {com.docker.network.bridge.inhibit_ipv4: "true"}

volumes:
  published:
  relay:
  socket:
  state:
  tools:
  trust:
  workspace:
