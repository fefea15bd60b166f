rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'nodeagent_node_finding{node="w1",id="runtime-down",severity="error"}', values: 1x60}
      - {series: 'nodeagent_node_finding{node="w2",id="runtime-down",severity="error"}', values: 1x60}
      - {series: 'nodeagent_node_taken_out{node="w2"}', values: 1x60}
      - {series: 'nodeagent_node_finding{node="w3",id="swap-at-boot",severity="warning"}', values: 1x60}
    alert_rule_test:
      - {alertname: NodeagentNodeBroken, eval_time: 9m}
      - alertname: NodeagentNodeBroken
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: w1, id: runtime-down, severity: critical}
            exp_annotations: {summary: "w1 has runtime-down; run nodeagent doctor w1"}
  - interval: 1m
    input_series:
      - {series: 'up{job="nodeagent",node="w1"}', values: 0x60}
      - {series: 'up{job="nodeagent",node="w2"}', values: 0x60}
      - {series: 'nodeagent_node_in_maintenance{node="w2"}', values: 1x60}
      - {series: 'up{job="nodeagent",node="w3"}', values: 1x60}
    alert_rule_test:
      - {alertname: NodeagentAgentDown, eval_time: 14m}
      - alertname: NodeagentAgentDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: w1, severity: warning}
            exp_annotations: {summary: "The agent of w1 does not answer"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_node_in_maintenance{node="w1"}', values: 1x200}
      - {series: 'nodeagent_node_in_maintenance{node="w2"}', values: 1x30 0x170}
    alert_rule_test:
      - {alertname: NodeagentNodeLeftOut, eval_time: 119m}
      - alertname: NodeagentNodeLeftOut
        eval_time: 121m
        exp_alerts:
          - exp_labels: {node: w1, severity: warning}
            exp_annotations: {summary: "A job has had w1 out for two hours; run nodeagent doctor w1"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_rollout_stalled{rollout="a"}', values: 1x60}
      - {series: 'nodeagent_rollout_stalled{rollout="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: NodeagentRolloutStalled, eval_time: 4m}
      - alertname: NodeagentRolloutStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {rollout: a, severity: warning}
            exp_annotations: {summary: "Rollout a needs a person"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_policy_condition{type="Degraded",reason="BackupFailed"}', values: 1x60}
      - {series: 'nodeagent_policy_condition{type="Ready",reason="UpToDate"}', values: 1x60}
    alert_rule_test:
      - {alertname: NodeagentPolicyNeedsAttention, eval_time: 29m}
      - alertname: NodeagentPolicyNeedsAttention
        eval_time: 31m
        exp_alerts:
          - exp_labels: {type: Degraded, reason: BackupFailed, severity: warning}
            exp_annotations: {summary: "The MaintenancePolicy is Degraded: BackupFailed"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_controller_reconciled_timestamp_seconds', values: 0x60}
    alert_rule_test:
      - {alertname: NodeagentControllerDown, eval_time: 18m}
      - alertname: NodeagentControllerDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica of the controller is at work"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_backup_timestamp_seconds', values: 600x200}
      - {series: 'nodeagent_backup_interval_seconds', values: 1800x200}
    alert_rule_test:
      - {alertname: NodeagentBackupOverdue, eval_time: 80m}
      - alertname: NodeagentBackupOverdue
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "etcd has missed two backups"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_certificate_expiry_timestamp_seconds{node="cp",certificate="apiserver.crt"}', values: 1200000x60}
      - {series: 'nodeagent_certificate_expiry_timestamp_seconds{node="w1",certificate="kubelet client"}', values: 9000000x60}
    alert_rule_test:
      - {alertname: NodeagentCertificateExpiring, eval_time: 14m}
      - alertname: NodeagentCertificateExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: cp, severity: critical}
            exp_annotations: {summary: "A certificate of cp ends within two weeks; run nodeagent certs list cp"}
  - interval: 1h
    input_series:
      - {series: 'nodeagent_node_pending_updates{node="w1",kind="security"}', values: 2x220}
      - {series: 'nodeagent_node_pending_updates{node="w2",kind="security"}', values: 2x100 0 2x120}
      - {series: 'nodeagent_node_pending_updates{node="w3",kind="all"}', values: 2x220}
    alert_rule_test:
      - {alertname: NodeagentSecurityUpdatesPending, eval_time: 190h}
      - alertname: NodeagentSecurityUpdatesPending
        eval_time: 194h
        exp_alerts:
          - exp_labels: {node: w1, severity: warning}
            exp_annotations: {summary: "w1 has had security updates pending for over a week"}
  - interval: 1m
    input_series:
      - {series: 'nodeagent_node_drift{node="w1"}', values: 3x200}
      - {series: 'nodeagent_node_drift{node="w2"}', values: 0x200}
    alert_rule_test:
      - {alertname: NodeagentSettingsDrift, eval_time: 119m}
      - alertname: NodeagentSettingsDrift
        eval_time: 121m
        exp_alerts:
          - exp_labels: {node: w1, severity: info}
            exp_annotations: {summary: "w1 differs from its declared settings; run nodeagent config diff w1"}
