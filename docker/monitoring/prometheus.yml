global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert for a guard that is down, and the dashboard, look for this job name.
  - job_name: egressguard
    static_configs:
      - targets: ["guard:9750"]
