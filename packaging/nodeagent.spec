# The program is already built, and maybe for another architecture.
%global __os_install_post %{nil}
%global _build_id_links none

Name: nodeagent
Version: %{release_version}
Release: 1
Summary: Maintenance agent for Kubernetes nodes
License: Apache-2.0
AutoReqProv: no
Requires: systemd

%description
A daemon whose mTLS API controls the kubelet, containerd, kubeadm, packages
and network state, and the command that upgrades a whole cluster through it.
Until it is enrolled, it serves only callers on its own machine.

%install
cp -a %{tree}/. %{buildroot}

%post
# The unit that `nodeagent install` wrote would hide the package's.
own=/etc/systemd/system/nodeagent.service
if grep -qsx 'ExecStart=/usr/local/bin/nodeagent serve' $own; then
  rm -f $own /etc/systemd/system/multi-user.target.wants/nodeagent.service /usr/local/bin/nodeagent
fi
[ "$1" != 1 ] || systemctl --quiet enable nodeagent.service || :
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if [ "$1" = 1 ]; then systemctl restart nodeagent.service || :; else systemctl try-restart nodeagent.service || :; fi
fi

%preun
if [ "$1" = 0 ]; then
  # An update's guard would put the program back.
  [ ! -e /etc/systemd/system/nodeagent-update.service ] || { echo "nodeagent is updating itself; try again in a minute" >&2; exit 1; }
  systemctl --quiet disable --now nodeagent.service || :
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%files
/usr/bin/nodeagent
/usr/bin/kubectl-nodeagent
/usr/lib/systemd/system/nodeagent.service
/usr/share/bash-completion/completions/nodeagent
/usr/share/fish/vendor_completions.d/nodeagent.fish
/usr/share/zsh/site-functions/_nodeagent
%doc /usr/share/man/man1/*nodeagent*
%doc /usr/share/doc/nodeagent
%license /usr/share/licenses/nodeagent
