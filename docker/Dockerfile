# From the root of the checkout: docker build -f docker/Dockerfile -t egressguard:local .
# BASE needs Python 3.12 or later with venv and its headers, a shell and the system's root certificates.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# PACKAGE can name a wheel that is already compiled, and COMPILE=0 gives a slower guard in less time.
ARG PACKAGE=/source COMPILE=1
# The compiler stays in this stage.
RUN if [ "$COMPILE" = 1 ] && ! command -v gcc && command -v apt-get; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev; \
    fi
COPY . /source
RUN python3 -m venv /opt/egressguard \
    && EGRESSGUARD_COMPILE=$COMPILE /opt/egressguard/bin/pip install --no-cache-dir \
        --constraint /source/constraints.txt "${PACKAGE}[aws,redis]" \
    && /opt/egressguard/bin/pip uninstall --yes pip \
    && install -m 755 /source/docker/healthcheck /source/docker/setup /opt/egressguard/bin

FROM ${BASE}
COPY --from=build /opt/egressguard /opt/egressguard
# A new named volume takes its owner and contents from the folder that it covers. bin and trust are
# mount points for a sandbox that has the socket's volume read-only.
RUN install -d -o 10001 -g 10001 -m 755 /run/egressguard /run/egressguard/bin /run/egressguard/trust \
        /var/lib/egressguard/public \
    && install -d -o 10001 -g 10001 -m 750 /var/lib/egressguard /var/log/egressguard
ENV PATH=/opt/egressguard/bin:$PATH \
    EGRESSGUARD_POLICY=/etc/egressguard/policy.yaml \
    EGRESSGUARD_LISTEN=unix:/run/egressguard/proxy.sock \
    EGRESSGUARD_ADMIN=0.0.0.0:9750 \
    EGRESSGUARD_LOG=/var/log/egressguard/decisions.jsonl \
    EGRESSGUARD_STATE=/var/lib/egressguard \
    EGRESSGUARD_ALWAYS_BUNDLE=1
USER 10001:10001
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["healthcheck"]
ENTRYPOINT ["egressguard"]
CMD ["serve"]
