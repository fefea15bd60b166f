image:
  # Where you have pushed the image that packaging/build writes.
  repository: ""
  # By default the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Lets it make bootstrap tokens, and so read every Secret in kube-system.
allowRejoin: false

# As the file of `nodeagent controller install --settings`. With none, the Secret nodeagent-settings is yours to make.
settings: {}

# These are added to the chart's own.
nodeSelector: {}
tolerations: []

resources:
  requests: {cpu: 20m, memory: 64Mi}
