groups:
  - name: nodeagent
    rules:
      - alert: NodeagentNodeBroken
        expr: max by (node, id) (nodeagent_node_finding{severity="error"}) unless on (node) (nodeagent_node_in_maintenance == 1 or nodeagent_node_taken_out == 1)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.node }} has {{ $labels.id }}; run nodeagent doctor {{ $labels.node }}"}
      - alert: NodeagentAgentDown
        expr: max by (node) (up{job="nodeagent"}) == 0 unless on (node) (nodeagent_node_in_maintenance == 1 or nodeagent_node_taken_out == 1)
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The agent of {{ $labels.node }} does not answer"}
      - alert: NodeagentNodeLeftOut
        expr: max by (node) (nodeagent_node_in_maintenance) == 1
        for: 2h
        labels: {severity: warning}
        annotations: {summary: "A job has had {{ $labels.node }} out for two hours; run nodeagent doctor {{ $labels.node }}"}
      - alert: NodeagentRolloutStalled
        expr: max by (rollout) (nodeagent_rollout_stalled) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Rollout {{ $labels.rollout }} needs a person"}
      - alert: NodeagentPolicyNeedsAttention
        expr: max by (type, reason) (nodeagent_policy_condition{type=~"Stalled|Degraded"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The MaintenancePolicy is {{ $labels.type }}: {{ $labels.reason }}"}
      - alert: NodeagentControllerDown
        expr: absent(time() - nodeagent_controller_reconciled_timestamp_seconds < 600)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No replica of the controller is at work"}
      - alert: NodeagentBackupOverdue
        expr: time() - (max(nodeagent_backup_timestamp_seconds) or vector(0)) > 2 * max(nodeagent_backup_interval_seconds)
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "etcd has missed two backups"}
      - alert: NodeagentCertificateExpiring
        expr: min by (node) (nodeagent_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "A certificate of {{ $labels.node }} ends within two weeks; run nodeagent certs list {{ $labels.node }}"}
      - alert: NodeagentSecurityUpdatesPending
        expr: max by (node) (min_over_time(nodeagent_node_pending_updates{kind="security"}[2h])) > 0
        for: 8d
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} has had security updates pending for over a week"}
      - alert: NodeagentSettingsDrift
        expr: max by (node) (nodeagent_node_drift) > 0
        for: 2h
        labels: {severity: info}
        annotations: {summary: "{{ $labels.node }} differs from its declared settings; run nodeagent config diff {{ $labels.node }}"}
