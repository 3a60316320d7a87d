# For `promtool test rules`: each alert is silent while all is well, and fires when it is not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{pod="a"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: AzureCcmNoLeader, eval_time: 12m, exp_alerts: []}
      - alertname: AzureCcmNoLeader
        eval_time: 35m
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: {summary: No replica holds the Lease}}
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
