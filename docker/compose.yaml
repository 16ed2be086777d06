# AGENT_IMAGE=my-agent docker compose up -d
#
# agent --loopback--> relay --Unix socket--> guard --> the hosts in policy/policy.yaml
#
# Put your own changes in compose.override.yaml. docs/compose.md explains the rest.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-egressguard: &egressguard
  <<: *confined
  image: egressguard:local
  # The image is built here. One of that name in a registry would be a stranger's.
  pull_policy: never

services:
  agent:
    image: ${AGENT_IMAGE:-python:3.13-slim}
    # This is the enforcement: that network is loopback and nothing else.
    network_mode: service:network
    env_file: agent.env
    # Otherwise Docker fills these in from its own `proxies` setting, with that proxy's password.
    environment: {ALL_PROXY: "", all_proxy: "", FTP_PROXY: "", ftp_proxy: ""}
    volumes:
      - ${AGENT_WORKSPACE:-workspace}:/workspace
      # Git runs hooks and settings from this folder, outside the sandbox. Without AGENT_WORKSPACE there is
      # nothing to protect, and this line only mounts `tools` a second time.
      - ${AGENT_WORKSPACE:-tools}${AGENT_WORKSPACE:+/.git}:${AGENT_WORKSPACE:+/workspace}/.git:ro
      - trust:/run/egressguard/trust:ro
      - tools:/run/egressguard/bin:ro
    security_opt: ["no-new-privileges:true"]
    mem_limit: ${AGENT_MEMORY:-8g}
    pids_limit: 4096
    # Keeps an image whose command is a shell running.
    stdin_open: true
    tty: true
    depends_on:
      ready: {condition: service_completed_successfully}

  # Only holds the namespace that the agent and the relay share. It does not use the guard's image, since
  # Compose replaces whatever shares the network of a container that it replaces.
  network:
    <<: *confined
    image: ${AGENT_IMAGE:-python:3.13-slim}
    entrypoint: [sleep, "2147483647"]
    user: "65534:65534"
    network_mode: none
    hostname: sandbox
    extra_hosts: ["sandbox:127.0.0.1"]
    # The relay answers there. It answers every name, so a search domain would always win.
    dns: [127.0.0.53]
    dns_search: ["."]
    healthcheck: {disable: true}
    stop_signal: SIGKILL
    restart: unless-stopped

  relay:
    <<: *egressguard
    command:
      - relay
      - --capture
      - --capture-state=/var/lib/relay/stand-ins
      - --publish=/run/published/server.sock:${AGENT_PORT:-3000}
    network_mode: service:network
    # The relay would take a login from the variables that Docker's own `proxies` setting adds.
    env_file: agent.env
    # Docker gives a capability to root alone. The relay gives it up before it reads from the agent.
    user: "0:10001"
    cap_add: [NET_ADMIN]
    volumes:
      # The folder, since a restarted guard makes a new socket.
      - socket:/run/egressguard:ro
      - relay:/var/lib/relay
      - published:/run/published
    healthcheck: {disable: true}
    restart: unless-stopped
    depends_on:
      guard: {condition: service_healthy}

  # Ends once the relay listens on 127.0.0.1:3128. A health check would cost processor time for as long
  # as the agent runs, and a trial connection would reach the guard and be counted.
  ready:
    <<: *egressguard
    network_mode: service:network
    entrypoint: [timeout, "60", sh, -c]
    command: ['until grep -q "0100007F:0C38 00000000:0000 0A" /proc/net/tcp; do sleep 0.1; done']
    healthcheck: {disable: true}
    depends_on: [relay]

  # With `--profile publish`, the agent's server on AGENT_PORT appears on the host's loopback.
  # Connections only go in: this container passes them to the relay, and accepts nothing from the agent.
  publish:
    <<: *egressguard
    profiles: [publish]
    command: [relay, --listen=0.0.0.0:3000, --socket=/run/published/server.sock]
    ports:
      - 127.0.0.1:${AGENT_PORT:-3000}:3000
    volumes:
      - published:/run/published:ro
    healthcheck: {disable: true}
    restart: unless-stopped
    depends_on:
      ready: {condition: service_completed_successfully}

  guard:
    <<: *egressguard
    environment:
      # So that a restart gives no upload or rate budget back.
      EGRESSGUARD_STORE: /var/lib/egressguard/budgets.db
      # Prometheus asks by this name. Other names are refused, so that a web page cannot read the published port.
      EGRESSGUARD_ADMIN_HOST: guard
      # The review page's commands are for the host, where the policy can be written.
      EGRESSGUARD_POLICY_SHOWN_AS: ${GUARD_FOLDER:-.}/policy/policy.yaml
    networks: [default, services]
    ports:
      - 127.0.0.1:9750:9750
    volumes:
      # The folder, since most editors save by replacing the file.
      - ${GUARD_FOLDER:-.}/policy:/etc/egressguard:ro
      - ${GUARD_FOLDER:-.}/log:/var/log/egressguard
      - socket:/run/egressguard
      - state:/var/lib/egressguard
      # A volume of its own, so that the agent can have the certificates without the CA's key.
      - trust:/var/lib/egressguard/public
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}

  # Runs the script docker/setup, which prepares the log's folder and key, and the agent's two commands.
  setup:
    <<: *egressguard
    build:
      context: ..
      dockerfile: docker/Dockerfile
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID]
    network_mode: none
    entrypoint: [setup]
    healthcheck: {disable: true}
    volumes:
      - ${GUARD_FOLDER:-.}/log:/log
      - ${GUARD_FOLDER:-.}/keys:/keys
      - state:/var/lib/egressguard
      - tools:/tools

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./monitoring:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

networks:
  # For servers that the agent may use, such as a database. It has no way out, so they offer the agent none.
  services:
    internal: true
    # The host takes no address on this network, so its own servers are out of reach too.
    driver_opts: {com.docker.network.bridge.inhibit_ipv4: "true"}

volumes:
  prometheus:
  published:
  relay:
  socket:
  state:
  tools:
  trust:
  workspace:
