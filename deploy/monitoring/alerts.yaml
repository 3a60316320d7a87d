# What to do about each is in docs/operations.md.
groups:
  - name: azure-ccm
    rules:
      - alert: AzureCcmNoLeader
        expr: max(leader_election_master_status) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No replica holds the Lease}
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
