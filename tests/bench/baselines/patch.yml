# A lean playbook that patches workers one at a time, and reboots those that ask for it.
- hosts: "{{ nodes }}"
  serial: 1
  gather_facts: false
  vars:
    node: "{{ inventory_hostname }}"
  tasks:
    - {command: "kubectl drain {{ node }} --ignore-daemonsets --delete-emptydir-data --force", delegate_to: localhost}
    - apt: {update_cache: true, upgrade: safe}
    - {stat: {path: /run/reboot-required}, register: flag}
    - {reboot: {}, when: flag.stat.exists}
    - {command: "kubectl wait --for=condition=Ready node/{{ node }} --timeout=180s", delegate_to: localhost}
    - {command: "kubectl uncordon {{ node }}", delegate_to: localhost}
