# Laid out like the upstream packages, around the real binaries.
%global _binary_payload w1.zstdio
%global _build_id_links none
%global __os_install_post %{nil}
%global __spec_install_post %{nil}

Name: kubelet
Version: %{k8s}
Release: 150500.1.1
Summary: kubelet
License: Apache-2.0
AutoReqProv: no
Requires: kubernetes-cni >= %{k8s}
%description

%package -n kubeadm
Summary: kubeadm
AutoReqProv: no
%description -n kubeadm

%package -n kubectl
Summary: kubectl
AutoReqProv: no
%description -n kubectl

%package -n kubernetes-cni
Summary: kubernetes-cni
%description -n kubernetes-cni

%install
cd %{buildroot}
install -Dt usr/bin %{lab}/k8s-%{k8s}/bin/kubeadm %{lab}/k8s-%{k8s}/bin/kubelet %{lab}/k8s-%{k8s}/bin/kubectl
install -Dm644 -t usr/lib/systemd/system %{here}/files/kubelet.service
sed s/default/sysconfig/ %{here}/files/10-kubeadm.conf | install -Dm644 /dev/stdin usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
printf '# kubelet %{k8s}\nKUBELET_EXTRA_ARGS=\n' | install -Dm644 /dev/stdin etc/sysconfig/kubelet
echo %{k8s} | install -Dm644 /dev/stdin opt/cni/version

%files
/usr/bin/kubelet
/usr/lib/systemd/system/kubelet.service
%config(noreplace) /etc/sysconfig/kubelet

%files -n kubeadm
/usr/bin/kubeadm
/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf

%files -n kubectl
/usr/bin/kubectl

%files -n kubernetes-cni
/opt/cni/version
