groups:
  - name: egressguard
    rules:
      # increase() cannot see an attempt made before a series' first scrape, hence the second half.
      # An address that the policy lists on purpose is allowed, and raises nothing.
      - alert: EgressguardMetadataAttempt
        expr: |
          sum by (instance, client) (
              increase(egressguard_decisions_total{decision="deny", address_class="metadata"}[10m]) > 0
            or
              egressguard_decisions_total{decision="deny", address_class="metadata"} > 0
              unless last_over_time(egressguard_decisions_total{decision="deny", address_class="metadata"}[1h] offset 10m)
          )
        labels:
          severity: critical
        annotations:
          summary: Client {{ $labels.client }} tried to reach a cloud metadata address
          description: The guard {{ $labels.instance }} refused it. Read the decision log around that time.

      # With many clients, most series appear with their first event. All of a new series' count is recent.
      - alert: EgressguardRefusalSurge
        expr: |
          sum by (client) (
              egressguard_decisions_total{decision="deny"}
              unless last_over_time(egressguard_decisions_total{decision="deny"}[1h] offset 5m)
            or
              increase(egressguard_decisions_total{decision="deny"}[5m])
          ) > 100
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Client {{ $labels.client }} was refused over 100 times in 5 minutes
          description: The policy lacks a host, or the agent is probing. `egressguard log` shows which.

      - alert: EgressguardPolicyInvalid
        expr: egressguard_policy_valid == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The policy file of {{ $labels.instance }} is invalid
          description: The last good policy is in force, and a restart would fail. Run `egressguard check`.

      - alert: EgressguardLogUnwritable
        expr: egressguard_log_writable == 0
        labels:
          severity: critical
        annotations:
          summary: The guard {{ $labels.instance }} cannot write its decision log
          description: It refuses everything new until it can. Check the disk and the folder's permissions.

      # Report mode is for learning a policy, so this allows an hour for that.
      - alert: EgressguardReportMode
        expr: egressguard_report_mode == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Client {{ $labels.client }} has been in report mode for an hour
          description: The guard {{ $labels.instance }} lets it reach any public host that is not denied.

      # An origin that never answers looks like a parent that does not, so a few failures raise nothing.
      - alert: EgressguardUpstreamProxyFailing
        expr: |
          increase(egressguard_dependency_failures_total{dependency="upstream_proxy"}[5m])
          > ignoring (dependency) increase(egressguard_connect_seconds_count[5m]) / 2
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The parent proxy of {{ $labels.instance }} is failing
          description: It cannot be reached, does not answer or refuses the login. `egressguard log --records` shows which.

      # A guard calls its store even while it is idle.
      - alert: EgressguardStoreFailing
        expr: increase(egressguard_dependency_failures_total{dependency="store"}[2m]) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: The guard {{ $labels.instance }} cannot use its store
          description: It refuses every request that has an upload or rate limit. Its own output gives the cause.

      - alert: EgressguardCaExpiring
        expr: egressguard_ca_expiry_timestamp_seconds - time() < 30 * 86400
        labels:
          severity: warning
        annotations:
          summary: The CA of {{ $labels.instance }} expires within 30 days
          description: Decrypted connections will then fail. Replace ca-key.pem, and restart the guard and its sandboxes.

      # Under service discovery, a guard that is gone has no `up` series at all.
      - alert: EgressguardDown
        expr: up{job="egressguard"} == 0 or absent(up{job="egressguard"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A guard is down
          description: Prometheus cannot scrape {{ or $labels.instance "any guard" }}. Its agents have no way out.
