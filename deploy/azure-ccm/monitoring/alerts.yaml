# What to do about each is in docs/operations.md.
groups:
  - name: azure-ccm
    rules:
      # Other components export leader_election_master_status too, so it counts only beside a metric that is ours alone.
      # `absent` also holds when no replica is left to scrape.
      - alert: AzureCcmNoLeader
        expr: absent(leader_election_master_status == 1 and on (job, instance) azure_ccm_config_last_reload_successful)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No replica holds the Lease}
      - alert: AzureCcmClusterIdentityMismatch
        expr: max(azure_ccm_cluster_identity_mismatch) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The cluster's name does not match Azure, so no Service is changed"}
      # `increase` misses the first refusal if the series begins with it. The second half finds such a series.
      - alert: AzureCcmGuardRefusal
        expr: count by (resource) (increase(azure_ccm_guard_refusals_total[1h]) > 0 or (azure_ccm_guard_refusals_total > 0 unless azure_ccm_guard_refusals_total offset 1h))
        labels: {severity: warning}
        annotations: {summary: "The controller manager planned an unsafe write, and did not send it"}
      - alert: AzureCcmThrottled
        expr: max by (bucket) (avg_over_time((azure_ccm_budget_closed_seconds > bool 0)[15m:1m])) > 0.5
        labels: {severity: warning}
        annotations: {summary: Azure keeps throttling the subscription}
      - alert: AzureCcmNodesUnknown
        expr: max(azure_ccm_nodes_unknown) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Azure does not say what became of a NotReady Node}
      - alert: AzureCcmServicesNotServed
        expr: max by (standing) (azure_ccm_services{standing=~"frozen|failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: A Service is not getting what it asks for}
      - alert: AzureCcmRepeatedDrift
        expr: sum(increase(azure_ccm_drift_repairs_total[1h])) > 5
        labels: {severity: warning}
        annotations: {summary: Something else keeps changing our Azure resources}
      - alert: AzureCcmConfigRejected
        expr: min(azure_ccm_config_last_reload_successful) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The new cloud config cannot be used}
