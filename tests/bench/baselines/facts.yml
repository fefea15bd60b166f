# What `nodeagent status` shows, in the fewest tasks: the system, packages and holds, units, runtime and certificates.
- hosts: all
  gather_facts: true
  gather_subset: ["!all", hardware]
  tasks:
    - shell: |
        set -e
        dpkg-query --show --showformat='${Package} ${Version} ${db:Status-Abbrev}\n' kubeadm kubelet kubectl containerd
        systemctl show kubelet containerd --property=ActiveState,SubState,UnitFileState,MainPID,NRestarts
        ctr version
        grep server: /etc/kubernetes/kubelet.conf
        for file in /etc/kubernetes/pki/ca.crt /var/lib/kubelet/pki/kubelet-client-current.pem; do
          openssl x509 -noout -enddate -in $file
        done
