# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one attempt on metadata fires, and ends ten minutes later
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="builder", decision="deny", address_class="metadata"}
        values: 0x19 1x30
    alert_rule_test:
      - {alertname: EgressguardMetadataAttempt, eval_time: 19m}
      - &metadata
        alertname: EgressguardMetadataAttempt
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, client: builder}
            exp_annotations:
              summary: Client builder tried to reach a cloud metadata address
              description: The guard a refused it. Read the decision log around that time.
      - {alertname: EgressguardMetadataAttempt, eval_time: 31m}

  - name: an attempt made before the first scrape fires
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="builder", decision="deny", address_class="metadata"}
        values: _x20 1x30
    alert_rule_test:
      - *metadata
      - {alertname: EgressguardMetadataAttempt, eval_time: 31m}

  - name: an old attempt does not fire again after a gap in the scrapes
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="builder", decision="deny", address_class="metadata"}
        values: 1x19 _x20 1x10
    alert_rule_test:
      - {alertname: EgressguardMetadataAttempt, eval_time: 42m}

  - name: private addresses and a listed metadata address do not fire
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="builder", decision="deny", address_class="private"}
        values: 0+1x20
      - series: egressguard_decisions_total{instance="a", client="builder", decision="allow", address_class="metadata"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: EgressguardMetadataAttempt, eval_time: 5m}

  - name: a surge is added up over replicas, and only refusals count
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="noisy", decision="deny"}
        values: 0x9 15+15x10
      - series: egressguard_decisions_total{instance="b", client="noisy", decision="deny"}
        values: 0x9 15+15x10
      - series: egressguard_decisions_total{instance="a", client="calm", decision="deny"}
        values: 0+15x20
      - series: egressguard_decisions_total{instance="a", client="calm", decision="would_deny"}
        values: 0+500x20
      - series: egressguard_decisions_total{instance="a", client="calm", decision="error"}
        values: 0+500x20
    alert_rule_test:
      - {alertname: EgressguardRefusalSurge, eval_time: 9m}
      - alertname: EgressguardRefusalSurge
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, client: noisy}
            exp_annotations:
              summary: Client noisy was refused over 100 times in 5 minutes
              description: The policy lacks a host, or the agent is probing. `egressguard log` shows which.

  - name: a surge that comes with a series' first scrape fires, and ends five minutes later
    interval: 1m
    input_series:
      - series: egressguard_decisions_total{instance="a", client="noisy", decision="deny"}
        values: _x10 500x20
    alert_rule_test:
      - alertname: EgressguardRefusalSurge
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, client: noisy}
            exp_annotations:
              summary: Client noisy was refused over 100 times in 5 minutes
              description: The policy lacks a host, or the agent is probing. `egressguard log` shows which.
      - {alertname: EgressguardRefusalSurge, eval_time: 16m}

  - name: a policy that stays invalid fires, and a slip while editing does not
    interval: 1m
    input_series:
      - {series: 'egressguard_policy_valid{instance="a"}', values: 1 0 1 0 0 1}
    alert_rule_test:
      - {alertname: EgressguardPolicyInvalid, eval_time: 1m}
      - alertname: EgressguardPolicyInvalid
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The policy file of a is invalid
              description: The last good policy is in force, and a restart would fail. Run `egressguard check`.
      - {alertname: EgressguardPolicyInvalid, eval_time: 5m}

  - name: an unwritable log fires at once
    interval: 1m
    input_series:
      - {series: 'egressguard_log_writable{instance="a"}', values: 1 0 1}
    alert_rule_test:
      - {alertname: EgressguardLogUnwritable, eval_time: 0m}
      - alertname: EgressguardLogUnwritable
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The guard a cannot write its decision log
              description: It refuses everything new until it can. Check the disk and the folder's permissions.
      - {alertname: EgressguardLogUnwritable, eval_time: 2m}

  - name: a guard that is down or gone fires, and a restart or another job does not
    interval: 1m
    input_series:
      - {series: 'up{job="egressguard", instance="a"}', values: 1 0 1 0 0 1 stale}
      - {series: 'up{job="other", instance="z"}', values: 0x10}
    alert_rule_test:
      - {alertname: EgressguardDown, eval_time: 1m}
      - alertname: EgressguardDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: egressguard, instance: a}
            exp_annotations:
              summary: A guard is down
              description: Prometheus cannot scrape a. Its agents have no way out.
      - {alertname: EgressguardDown, eval_time: 5m}
      - alertname: EgressguardDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: egressguard}
            exp_annotations:
              summary: A guard is down
              description: Prometheus cannot scrape any guard. Its agents have no way out.

  - name: report mode fires after an hour, and a short trial does not
    interval: 1m
    input_series:
      - {series: 'egressguard_report_mode{instance="a", client="builder"}', values: 1x70 stale}
      - {series: 'egressguard_report_mode{instance="a", client="trial"}', values: 1x30 stale}
    alert_rule_test:
      - {alertname: EgressguardReportMode, eval_time: 59m}
      - alertname: EgressguardReportMode
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, client: builder}
            exp_annotations:
              summary: Client builder has been in report mode for an hour
              description: The guard a lets it reach any public host that is not denied.
      - {alertname: EgressguardReportMode, eval_time: 72m}

  - name: a parent that is down or refuses the login fires, and a few failures among many successes do not
    interval: 1m
    input_series:
      - {series: 'egressguard_dependency_failures_total{instance="a", dependency="upstream_proxy"}', values: 0+1x9 19+10x10}
      - {series: 'egressguard_connect_seconds_count{instance="a"}', values: 0+10x9 90x10}
      # A plain request is dialled before the parent answers it with 407, so it counts as both.
      - {series: 'egressguard_dependency_failures_total{instance="b", dependency="upstream_proxy"}', values: 0x9 10+10x10}
      - {series: 'egressguard_connect_seconds_count{instance="b"}', values: 0+10x20}
    alert_rule_test:
      - {alertname: EgressguardUpstreamProxyFailing, eval_time: 9m}
      - alertname: EgressguardUpstreamProxyFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The parent proxy of a is failing
              description: &parent It cannot be reached, does not answer or refuses the login. `egressguard log --records` shows which.
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: The parent proxy of b is failing, description: *parent}

  - name: a store that stays down fires, and one failed call does not
    interval: 30s
    input_series:
      - {series: 'egressguard_dependency_failures_total{instance="a", dependency="store"}', values: 0x3 1x15 61+60x10 661x20}
    alert_rule_test:
      - {alertname: EgressguardStoreFailing, eval_time: 5m}
      - alertname: EgressguardStoreFailing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, dependency: store}
            exp_annotations:
              summary: The guard a cannot use its store
              description: It refuses every request that has an upload or rate limit. Its own output gives the cause.
      - {alertname: EgressguardStoreFailing, eval_time: 20m}

  - name: a CA fires 30 days before it expires
    interval: 1m
    input_series:
      # 30 days and 5 minutes after the test's start.
      - {series: 'egressguard_ca_expiry_timestamp_seconds{instance="a"}', values: 2592300x10}
    alert_rule_test:
      - {alertname: EgressguardCaExpiring, eval_time: 4m}
      - alertname: EgressguardCaExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The CA of a expires within 30 days
              description: Decrypted connections will then fail. Replace ca-key.pem, and restart the guard and its sandboxes.
