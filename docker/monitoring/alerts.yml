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

      # Under service discovery, a guard that is gone has no `up` series at all.
      - alert: EgressguardDown
        expr: up{job="egressguard"} == 0 or absent(up{job="egressguard"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A guard is down
          description: Prometheus cannot scrape {{ or $labels.instance "any guard" }}. Its agents have no way out.
