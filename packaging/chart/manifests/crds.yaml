# Each file here is one List, which `nodeagent controller install` and the Helm chart both apply.
apiVersion: v1
kind: List
items:
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: maintenancepolicies.nodeagent.internal
      annotations: {helm.sh/resource-policy: keep}
    spec:
      group: nodeagent.internal
      scope: Cluster
      names: {kind: MaintenancePolicy, plural: maintenancepolicies, singular: maintenancepolicy, shortNames: [mpol], categories: [nodeagent]}
      versions:
        - name: v1alpha1
          served: true
          storage: true
          subresources: {status: {}}
          additionalPrinterColumns:
            - {name: Kubernetes, type: string, jsonPath: .spec.kubernetes.version}
            - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
            - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
            - {name: Degraded, type: string, jsonPath: '.status.conditions[?(@.type=="Degraded")].status'}
            - {name: Nodes, type: integer, jsonPath: .status.nodes.total}
            - {name: Outdated, type: integer, jsonPath: .status.nodes.outdated}
            - {name: Failed, type: integer, jsonPath: .status.nodes.failed}
            - {name: Rollout, type: string, jsonPath: .status.activeRollout}
            - {name: Backup, type: date, jsonPath: .status.lastBackup}
            - {name: Next window, type: string, jsonPath: .status.nextWindow, priority: 1}
            - {name: First expiry, type: string, jsonPath: .status.earliestCertificateExpiry, priority: 1}
            - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
          schema:
            openAPIV3Schema:
              type: object
              description: The cluster's standing upkeep. A section that is left out is off.
              required: [spec]
              x-kubernetes-validations:
                - {rule: "self.metadata.name == 'default'", message: "metadata.name must be default: a cluster has one policy"}
              properties:
                spec:
                  type: object
                  properties:
                    kubernetes:
                      type: object
                      required: [version]
                      properties:
                        version: &version
                          type: string
                          description: A minor such as "1.34", which follows its patches, or one patch. No node is taken back.
                          maxLength: 16
                          x-kubernetes-validations:
                            - rule: self.matches('^v?[0-9]{1,4}[.][0-9]{1,4}([.][0-9]{1,4})?$')
                              message: must be a version such as "1.34" or "1.34.3"
                        patchDisruption: &patchDisruption
                          type: string
                          enum: [Drain, Restart]
                          description: Restart replaces the kubelet under running pods, within one minor and where every Service keeps an endpoint.
                    containerd: &containerd
                      type: object
                      required: [version]
                      properties:
                        version: *version
                    os: &os
                      type: object
                      description: The operating system's updates, from the nodes' own repositories.
                      properties:
                        updates: {type: string, enum: [Security, All], default: Security}
                        reboot: {type: string, enum: [IfRequired, Never], default: IfRequired}
                    certificates:
                      type: object
                      properties:
                        renewBefore:
                          type: string
                          default: 720h
                          maxLength: 16
                          x-kubernetes-validations:
                            - rule: self.matches('^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,5}s)?$') && self != '' && duration(self) >= duration('48h') && duration(self) <= duration('4380h')
                              message: must be from 48h to 4380h, which is half a year
                    etcd:
                      type: object
                      description: Encrypted backups, to the place in the controller's settings.
                      properties:
                        backupEvery:
                          type: string
                          default: 12h
                          maxLength: 16
                          x-kubernetes-validations:
                            - rule: self.matches('^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,5}s)?$') && self != '' && duration(self) >= duration('10s')
                              message: must be a duration of 10s or more, such as 12h
                        keep: {type: integer, minimum: 1, maximum: 10000, default: 14}
                    repair:
                      type: object
                      properties:
                        after: &duration
                          type: string
                          maxLength: 16
                          x-kubernetes-validations:
                            - rule: self.matches('^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,5}s)?$') && self != ''
                              message: must be a duration such as 90s, 5m or 1h30m
                        coolDown: *duration
                        upTo: {type: string, enum: [Fix, Reboot, Rejoin], default: Fix}
                        maxUnhealthy: &amount
                          x-kubernetes-int-or-string: true
                          maxLength: 4
                          pattern: ^([1-9][0-9]?|100)%$
                          minimum: 1
                          maximum: 100000
                    approval:
                      type: object
                      properties:
                        minor: {type: string, enum: [Automatic, Manual], default: Automatic}
                    windows: &windows
                      type: array
                      description: Nodes start only then, as in "Sat 22:00-06:00 Europe/Berlin". With none, at any time.
                      maxItems: 16
                      items:
                        type: string
                        maxLength: 120
                        x-kubernetes-validations:
                          - rule: self.matches('^(?i)((mon(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|fri(day)?|sat(urday)?|sun(day)?)(-(mon(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|fri(day)?|sat(urday)?|sun(day)?))?(, ?| ))*([01]?[0-9]|2[0-3]):[0-5][0-9]-(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00) [a-z][a-z0-9_/+-]*$')
                            message: must be [DAYS] HH:MM-HH:MM ZONE, such as "Mon-Fri 22:00-06:00 Europe/Berlin"
                          - rule: "!self.endsWith(' Local') && timestamp('2026-01-01T00:00:00Z').getHours(self.find('[^ ]*$')) >= 0"
                            message: must end with a time zone, such as UTC or Europe/Berlin
                          - rule: self.find('[0-9]+:[0-9]+-') == '' || self.find('[0-9]+:[0-9]+-') != self.find('[0-9]+:[0-9]+ ').trim() + '-'
                            message: must begin and end at different times
                    freezes:
                      type: array
                      description: No Rollout starts a node then, whoever made it, and nothing is repaired.
                      maxItems: 64
                      items:
                        type: object
                        required: [from, until]
                        x-kubernetes-validations:
                          - {rule: self.from < self.until, fieldPath: .until, message: must be later than from}
                        properties:
                          from: {type: string, format: date-time}
                          until: {type: string, format: date-time}
                          reason: {type: string, maxLength: 200}
                    pace: &pace
                      type: object
                      properties:
                        maxUnavailable: *amount
                        maxPer: {type: object, maxProperties: 8, additionalProperties: *amount, description: A limit for each value of these labels.}
                        maxFailures: {type: integer, minimum: 0, maximum: 100000}
                        canary: {x-kubernetes-int-or-string: true, maxLength: 4, pattern: '^([1-9][0-9]?|100)%$', minimum: 0, maximum: 100000}
                        canaryWait: *duration
                        gateTimeout: *duration
                        lbWait: *duration
                    drain: &drain
                      type: object
                      properties:
                        timeout: *duration
                        verifyTimeout: *duration
                        skipWaitForDelete: *duration
                        deleteEmptyDirData: {type: boolean, description: "Evict pods with an emptyDir, whose data is then lost."}
                        force: {type: boolean, description: "Evict pods that nothing will recreate, and Jobs that have no retry left."}
                    pools:
                      type: array
                      description: The first that matches a node wins. What a pool leaves out is as for the whole.
                      maxItems: 32
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name, selector]
                        properties:
                          name:
                            type: string
                            maxLength: 30
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                            x-kubernetes-validations:
                              - {rule: "self != 'default'", message: "must not be default, which is the nodes of no pool"}
                          selector: &selector
                            type: object
                            x-kubernetes-map-type: atomic
                            properties:
                              matchLabels:
                                type: object
                                maxProperties: 16
                                additionalProperties: &label-value {type: string, maxLength: 63, pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'}
                              matchExpressions:
                                type: array
                                maxItems: 16
                                items:
                                  type: object
                                  required: [key, operator]
                                  x-kubernetes-validations:
                                    - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                                      fieldPath: .values
                                      message: must be given for In and NotIn, and for no other operator
                                  properties:
                                    key: {type: string, maxLength: 317, pattern: '^[A-Za-z0-9][-A-Za-z0-9_./]*$'}
                                    operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                    values: {type: array, maxItems: 256, items: *label-value}
                          pace: *pace
                          windows: *windows
                    gates: &gates
                      type: array
                      description: Each must pass before the first node, and after every node.
                      maxItems: 16
                      items:
                        type: object
                        x-kubernetes-validations:
                          - {rule: has(self.object) != has(self.named), message: must have either object or named}
                        properties:
                          named: {type: string, minLength: 1, maxLength: 63, description: A URL or query in the controller's settings.}
                          object:
                            type: object
                            required: [apiVersion, kind, name, path, equals]
                            properties:
                              apiVersion: {type: string, maxLength: 300, pattern: '^([a-z0-9.-]+/)?[a-z0-9]+$'}
                              kind:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9]+$
                                x-kubernetes-validations:
                                  - {rule: "self.lowerAscii() != 'secret'", message: "must not be Secret, since what a gate finds is shown"}
                              namespace: {type: string, maxLength: 63, pattern: '^[a-z0-9-]+$'}
                              name: {type: string, maxLength: 253, pattern: '^[A-Za-z0-9][-A-Za-z0-9_.:]*$'}
                              path: {type: string, maxLength: 300, pattern: '^\{?\$?[.\[]', description: "A JSONPath, such as .status.ceph.health."}
                              equals: {type: string, maxLength: 300}
                    suspend: {type: boolean, description: "Nodes in flight finish, and nothing else is done."}
                status:
                  type: object
                  # Until the controller has seen it, Flux must not take it for ready.
                  default: {observedGeneration: -1}
                  properties:
                    observedGeneration: {type: integer}
                    conditions: &conditions
                      type: array
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [type]
                      items:
                        type: object
                        required: [type, status]
                        properties:
                          type: {type: string}
                          status: {type: string}
                          reason: {type: string}
                          message: {type: string}
                          lastTransitionTime: {type: string, format: date-time}
                          observedGeneration: {type: integer}
                    nodes: &counts {type: object, additionalProperties: {type: integer}}
                    activeRollout: {type: string}
                    nextWindow: {type: string, format: date-time}
                    lastBackup: {type: string, format: date-time}
                    earliestCertificateExpiry: {type: string, format: date-time}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: rollouts.nodeagent.internal
      annotations: {helm.sh/resource-policy: keep}
    spec:
      group: nodeagent.internal
      scope: Cluster
      names: {kind: Rollout, plural: rollouts, singular: rollout, shortNames: [nodero], categories: [nodeagent]}
      versions:
        - name: v1alpha1
          served: true
          storage: true
          subresources: {status: {}}
          additionalPrinterColumns:
            - {name: Phase, type: string, jsonPath: .status.phase}
            - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
            - {name: Done, type: integer, jsonPath: .status.counts.done}
            - {name: Waiting, type: integer, jsonPath: .status.counts.waiting}
            - {name: Deferred, type: integer, jsonPath: .status.counts.deferred}
            - {name: Failed, type: integer, jsonPath: .status.counts.failed}
            - {name: Active, type: string, jsonPath: '.status.active[0]'}
            - {name: Id, type: string, jsonPath: .status.id}
            - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
            - {name: Plan, type: string, jsonPath: .status.plan.digest, priority: 1}
            - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
          schema:
            openAPIV3Schema:
              type: object
              description: One run of whole, drained and verified jobs over some nodes.
              required: [spec]
              properties:
                spec:
                  type: object
                  required: [changes]
                  x-kubernetes-validations:
                    - {rule: has(self.selector) != has(self.nodes), message: "must have either selector, which is {} for all, or nodes"}
                    - {rule: "!has(self.except) || has(self.selector)", fieldPath: .except, message: needs a selector}
                    - {rule: self.changes == oldSelf.changes, fieldPath: .changes, message: cannot be changed; make another Rollout}
                    - rule: has(self.selector) == has(oldSelf.selector) && has(self.except) == has(oldSelf.except) && has(self.drain) == has(oldSelf.drain)
                      message: selector, except, nodes and drain cannot be added or taken out; make another Rollout
                    - {rule: "oldSelf.state != 'Abort' || self.state == 'Abort'", fieldPath: .state, message: an abort is for good}
                  properties:
                    selector:
                      <<: *selector
                      x-kubernetes-validations: &fixed [{rule: self == oldSelf, message: cannot be changed; make another Rollout}]
                    except: {type: array, maxItems: 32, items: *selector, x-kubernetes-validations: *fixed, description: Nodes that are left out.}
                    nodes:
                      x-kubernetes-validations: *fixed
                      type: array
                      minItems: 1
                      maxItems: 5000
                      x-kubernetes-list-type: set
                      items: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                    changes:
                      type: object
                      x-kubernetes-validations:
                        - rule: "[has(self.kubernetes) || has(self.os), has(self.containerd), has(self.reboot)].exists_one(it, it)"
                          message: must have kubernetes, os or both; or else containerd; or else reboot
                      properties:
                        kubernetes:
                          type: object
                          required: [version]
                          properties:
                            version: *version
                            patchDisruption: *patchDisruption
                            passing: {type: boolean, description: Leave the workers that can wait for one more minor.}
                            rejoin: {type: boolean, description: "Reset each worker and join it again, even if it has that version."}
                        containerd: *containerd
                        os: *os
                        reboot: {type: string, enum: [Always, IfRequired]}
                    pace: *pace
                    drain: {<<: *drain, x-kubernetes-validations: *fixed}
                    windows: *windows
                    gates: *gates
                    state: {type: string, enum: [Plan, Run, Pause, Abort], default: Run, description: Plan changes nothing.}
                    approvedPlan: {type: string, pattern: '^[0-9a-f]{16}$', description: It begins only if status.plan.digest is still this.}
                status:
                  type: object
                  default: {observedGeneration: -1}
                  properties:
                    observedGeneration: {type: integer}
                    conditions: *conditions
                    phase: {type: string}
                    id: {type: string, description: For `nodeagent rollouts`.}
                    plan:
                      type: object
                      properties:
                        digest: {type: string}
                        path: &lines {type: array, items: {type: string}}
                        drains: {type: integer}
                        reboots: {type: integer, description: At most.}
                        blockers: *lines
                    counts: *counts
                    active: *lines
                    deferred: &problems
                      type: array
                      items: {type: object, properties: {node: {type: string}, message: {type: string}}}
                    failures: *problems
