apiVersion: v2
name: nodeagent-controller
description: Runs a kubeadm cluster's upkeep unattended, through the nodeagent on each node
version: 0.6.0
appVersion: 0.6.0
kubeVersion: ">=1.30.0-0"
