# For `promtool test rules`: each alert is silent while all is well, and fires when it is not.
rule_files: [alerts.yaml]
tests:
  # Our replica loses the Lease, while kube-controller-manager keeps its own.
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="azure-ccm",instance="node-a"}', values: 1x10 0x30}
      - {series: 'azure_ccm_config_last_reload_successful{job="azure-ccm",instance="node-a"}', values: 1x40}
      - {series: 'leader_election_master_status{job="kube-controller-manager",instance="node-a"}', values: 1x40}
    alert_rule_test:
      - {alertname: AzureCcmNoLeader, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmNoLeader
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: {summary: No replica holds the Lease}}
  # Every replica is gone.
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="azure-ccm",instance="node-a"}', values: 1x10 stale}
      - {series: 'azure_ccm_config_last_reload_successful{job="azure-ccm",instance="node-a"}', values: 1x10 stale}
      - {series: 'leader_election_master_status{job="kube-controller-manager",instance="node-a"}', values: 1x40}
    alert_rule_test:
      - {alertname: AzureCcmNoLeader, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmNoLeader
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: {summary: No replica holds the Lease}}
  # Only kube-controller-manager lacks a leader.
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="azure-ccm",instance="node-a"}', values: 1x40}
      - {series: 'azure_ccm_config_last_reload_successful{job="azure-ccm",instance="node-a"}', values: 1x40}
      - {series: 'leader_election_master_status{job="kube-controller-manager",instance="node-a"}', values: 0x40}
    alert_rule_test:
      - {alertname: AzureCcmNoLeader, eval_time: 35m, exp_alerts: []}
  # The name stops matching.
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_cluster_identity_mismatch', values: 0x10 1x30}
    alert_rule_test:
      - {alertname: AzureCcmClusterIdentityMismatch, eval_time: 10m, exp_alerts: []}
      - alertname: AzureCcmClusterIdentityMismatch
        eval_time: 15m
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: {summary: "The cluster's name does not match Azure, so no Service is changed"}}
  # The series begins with one refusal, and another follows two hours later.
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_guard_refusals_total{resource="nsg"}', values: _x10 1x120 2x10}
    alert_rule_test:
      - {alertname: AzureCcmGuardRefusal, eval_time: 5m, exp_alerts: []}
      - alertname: AzureCcmGuardRefusal
        eval_time: 15m
        exp_alerts:
          - {exp_labels: {resource: nsg, severity: warning}, exp_annotations: {summary: "The controller manager planned an unsafe write, and did not send it"}}
      - {alertname: AzureCcmGuardRefusal, eval_time: 100m, exp_alerts: []}
      - alertname: AzureCcmGuardRefusal
        eval_time: 135m
        exp_alerts:
          - {exp_labels: {resource: nsg, severity: warning}, exp_annotations: {summary: "The controller manager planned an unsafe write, and did not send it"}}
  # The series begins at zero.
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_guard_refusals_total{resource="nsg"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: AzureCcmGuardRefusal, eval_time: 5m, exp_alerts: []}
      - alertname: AzureCcmGuardRefusal
        eval_time: 15m
        exp_alerts:
          - {exp_labels: {resource: nsg, severity: warning}, exp_annotations: {summary: "The controller manager planned an unsafe write, and did not send it"}}
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_budget_closed_seconds{bucket="reads"}', values: 0x10 30x30}
    alert_rule_test:
      - {alertname: AzureCcmThrottled, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmThrottled
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {bucket: reads, severity: warning}, exp_annotations: {summary: Azure keeps throttling the subscription}}
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_nodes_unknown', values: 0x10 2x30}
    alert_rule_test:
      - {alertname: AzureCcmNodesUnknown, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmNodesUnknown
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: warning}, exp_annotations: {summary: Azure does not say what became of a NotReady Node}}
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_services{standing="frozen"}', values: 0x10 1x30}
    alert_rule_test:
      - {alertname: AzureCcmServicesNotServed, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmServicesNotServed
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {standing: frozen, severity: warning}, exp_annotations: {summary: A Service is not getting what it asks for}}
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_drift_repairs_total', values: 0x10 1+1x30}
    alert_rule_test:
      - {alertname: AzureCcmRepeatedDrift, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmRepeatedDrift
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: warning}, exp_annotations: {summary: Something else keeps changing our Azure resources}}
  - interval: 1m
    input_series:
      - {series: 'azure_ccm_config_last_reload_successful', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: AzureCcmConfigRejected, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmConfigRejected
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: warning}, exp_annotations: {summary: The new cloud config cannot be used}}
