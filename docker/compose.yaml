# AGENT_IMAGE=my-agent docker compose up -d
#
# agent --loopback--> relay --Unix socket--> guard --> the hosts in policy/policy.yaml
#
# Put your own changes in compose.override.yaml. docs/docker.md explains the rest.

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
    volumes:
      - ${AGENT_WORKSPACE:-workspace}:/workspace
      - trust:/run/egressguard/trust:ro
      - tools:/run/egressguard/bin:ro
    # Keeps an image whose command is a shell running.
    stdin_open: true
    tty: true
    depends_on:
      relay: {condition: service_healthy}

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
    command: [relay, --capture, --capture-state, /var/lib/relay/stand-ins]
    network_mode: service:network
    # Docker gives a capability to root alone. The relay gives it up before it reads from the agent.
    user: "0:10001"
    cap_add: [NET_ADMIN]
    volumes:
      # The folder, since a restarted guard makes a new socket.
      - socket:/run/egressguard:ro
      - relay:/var/lib/relay
    healthcheck:
      # Listening on 127.0.0.1:3128? A connection would reach the guard and be counted.
      test: [CMD, grep, -q, "0100007F:0C38 00000000:0000 0A", /proc/net/tcp]
      interval: 2s
    restart: unless-stopped
    depends_on:
      guard: {condition: service_healthy}

  guard:
    <<: *egressguard
    environment:
      # So that a restart gives no upload or rate budget back.
      EGRESSGUARD_STORE: /var/lib/egressguard/budgets.db
      # Prometheus asks by this name. Other names are refused, so that a web page cannot read the published port.
      EGRESSGUARD_ADMIN_HOST: guard
    ports:
      - 127.0.0.1:9750:9750
    volumes:
      # The folder, since most editors save by replacing the file.
      - ./policy:/etc/egressguard:ro
      - ./log:/var/log/egressguard
      - socket:/run/egressguard
      - state:/var/lib/egressguard
      # A volume of its own, so that the agent can have the certificates without the CA's key.
      - trust:/var/lib/egressguard/public
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}

  # Runs once at each start. The guard gets ./log, whose group stays yours and passes to each new file,
  # so you can read the log whatever your user ID. The agent gets two one-file commands.
  setup:
    <<: *egressguard
    build:
      context: ..
      dockerfile: docker/Dockerfile
    user: "0:0"
    cap_add: [CHOWN, FOWNER, FSETID]
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        chown 10001 /log
        chmod 2770 /log
        egressguard relay --export /tools/relay
        egressguard verify --export /tools/verify
    healthcheck: {disable: true}
    volumes:
      - ./log:/log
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

volumes:
  prometheus:
  relay:
  socket:
  state:
  tools:
  trust:
  workspace:
