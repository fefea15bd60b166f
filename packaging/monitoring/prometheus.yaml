# For a Prometheus in the cluster that may list and watch nodes and pods.
global: {scrape_interval: 30s, evaluation_interval: 30s}
rule_files: [rules.yaml]
scrape_configs:
  - job_name: nodeagent
    scheme: https
    # From `nodeagent identity issue-user prometheus --role viewer`.
    tls_config: {ca_file: nodeagent/ca.crt, cert_file: nodeagent/tls.crt, key_file: nodeagent/tls.key}
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      - {source_labels: [__address__], regex: '(.+):\d+', replacement: '$1:10280', target_label: __address__}
      - {source_labels: [__meta_kubernetes_node_name], target_label: node}
  - job_name: nodeagent-controller
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [nodeagent-controller]}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase], regex: metrics;Running, action: keep}
