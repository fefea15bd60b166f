//! Lends real clusters to tests. Every command goes through `tests/lab/lab`, so it runs inside the lab's namespaces.
//!
//! A cluster outlives its test and goes to the next one, so there are as many as there are test threads. `cp` and
//! `w2` are shared and must be left working; `w1` and any further worker are the test's own to ruin.

mod command;
mod hold;
mod judge;
mod packages;
mod windows;

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

pub use command::{Background, Ran};
pub use judge::{Traffic, Verdict};
pub use packages::Kind;
use serde_json::Value;

pub const CLUSTER_VERSION: &str = "1.34.3";

fn script() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("lab/lab")
}

/// A file of the repository.
pub fn source(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Something that `tests/run` makes beside the binary: an example, a Python tool, the release build.
pub fn built(path: &str) -> String {
    let path = binary().with_file_name(path);
    assert!(path.exists(), "{} is missing; `tests/run` makes it", path.display());
    path.display().to_string()
}

/// Cargo does not build another package's binary for a test, and a stale one would prove nothing.
fn binary() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        if let Some(given) = std::env::var_os("NODEAGENT_BINARY") {
            return given.into();
        }
        let mut build = Command::new(env!("CARGO"));
        // Build scripts watch these, so passing them on would rebuild half of the dependencies.
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST"))
        {
            build.env_remove(name);
        }
        Ran::of(
            build
                .args(["build", "--workspace", "--bins", "--examples", "--features", "nodeagent/hold-steps"])
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .env_remove("OUT_DIR"),
        )
        .ok();
        let test = std::env::current_exe().expect("the test's own path");
        test.ancestors().nth(2).expect("a test is in target/PROFILE/deps").join("nodeagent")
    })
}

struct Cluster {
    id: String,
    /// Removes the lab when its input closes: on drop, and however this process dies.
    guard: Child,
    /// The version of a `w1` that no test has touched.
    untouched_w1: Option<String>,
}

static IDLE: Mutex<Vec<Cluster>> = Mutex::new(Vec::new());
/// Shared by every loan, unless one takes it whole.
static CORES: RwLock<()> = RwLock::new(());

impl Cluster {
    fn start(control_planes: &[&str], w1: Option<&str>, w2: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        assert!(nix::unistd::geteuid().is_root(), "the lab needs root: run `tests/run`, which uses sudo");
        let id = format!("test{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let mut guard = Command::new(script());
        // In a process group of its own, which Ctrl-C does not reach.
        guard.arg("guard").env("LAB_ID", &id).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = guard.process_group(0).spawn().expect("starting the lab's guard");
        let cluster = Self { id, guard, untouched_w1: w1.map(Into::into) };
        let workers = w1.map(|version| format!("w1={version}")).into_iter().chain([format!("w2={w2}")]);
        Ran::of(cluster.command().arg("up").args(control_planes).args(workers)).ok();
        cluster
    }

    fn command(&self) -> Command {
        let mut command = Command::new(script());
        command.env("LAB_ID", &self.id).env("NODEAGENT_BINARY", binary()).env_remove("LAB_HOME");
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        drop(self.guard.stdin.take());
        let _ = self.guard.wait();
    }
}

/// One test's loan of a cluster.
pub struct Lab {
    cluster: Option<Cluster>,
    share_of_cores: Option<RwLockReadGuard<'static, ()>>,
    more_workers: Vec<String>,
    is_passed_on: bool,
    /// For the test's own files on the operator's side, where commands start.
    pub dir: tempfile::TempDir,
}

impl Lab {
    fn lend(choose: impl FnOnce(Option<Cluster>) -> Cluster) -> Self {
        let share_of_cores = Some(CORES.read().unwrap_or_else(PoisonError::into_inner));
        let idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let dir = tempfile::tempdir().expect("making a directory");
        Self { cluster: Some(choose(idle)), share_of_cores, more_workers: Vec::new(), is_passed_on: true, dir }
    }

    fn borrow(w1: Option<&str>) -> Self {
        Self::lend(|idle| idle.unwrap_or_else(|| Cluster::start(&[], w1, CLUSTER_VERSION)))
    }

    /// `cp`, those further control planes and `w2`, at the version of that kind of worker. All are the test's own to ruin.
    pub fn of_its_own(control_planes: &[&str], w2: &str) -> Self {
        let lab = Self::lend(|idle| {
            drop(idle);
            Cluster::start(control_planes, None, w2)
        });
        lab.for_good()
    }

    /// For a test that changes `cp` or `w2` beyond repair: the cluster ends with it.
    pub fn for_good(mut self) -> Self {
        self.is_passed_on = false;
        self
    }

    /// One more worker that is the test's own.
    pub fn and_worker(mut self, name: &str, version: &str) -> Self {
        self.more_workers.push(name.into());
        self.create(name, version);
        self.lab(&["join", name]);
        self.wait_for_pod_network(name);
        self
    }

    /// `cp` and `w2`.
    pub fn shared() -> Self {
        Self::borrow(None)
    }

    /// Also a machine `w1` with an agent and these packages, which has not joined.
    pub fn with_machine(version: &str) -> Self {
        let lab = Self::borrow(None);
        lab.create("w1", version);
        lab
    }

    /// Also a worker `w1` at this version.
    pub fn with_worker(version: &str) -> Self {
        let lab = Self::borrow(Some(version));
        if lab.cluster().untouched_w1.is_none() {
            lab.create("w1", version);
            lab.lab(&["join", "w1"]);
        }
        lab.wait_for_pod_network("w1");
        lab
    }

    /// Waits for the other tests and keeps them waiting, since judged runs beside a heavy load would lose requests.
    pub fn take_all_cores(&mut self) -> RwLockWriteGuard<'static, ()> {
        self.share_of_cores = None;
        CORES.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// A machine with an agent and these packages, which has not joined.
    pub fn create(&self, name: &str, version: &str) {
        self.lab(&["create", name, version]);
        self.lab(&["enrol", name]);
    }

    fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().expect("the cluster is only taken on drop")
    }

    /// One of the lab script's own commands, which must succeed.
    pub fn lab(&self, arguments: &[&str]) {
        Ran::of(self.cluster().command().args(arguments)).ok();
    }

    /// Starts a real S3 server, and returns the variables that reach it.
    pub fn start_s3(&self) -> (Background, &'static str) {
        let mut server = Background::start(self.cluster().command().arg("s3"));
        server
            .runs_until("it is ready", |_| self.run("curl -fsm1 http://127.0.0.1:9000/minio/health/cluster").code == 0);
        (server, "AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_ACCESS_KEY_ID=lab AWS_SECRET_ACCESS_KEY=lab-secret")
    }

    fn outside_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster().command();
        command.arg("outside").args(arguments).current_dir(self.dir.path());
        command
    }

    /// A shell script on the operator's side, with `nodeagent` and `kubectl`.
    pub fn run(&self, script: &str) -> Ran {
        Ran::of(&mut self.outside_command(&["bash", "-eo", "pipefail", "-c", script]))
    }

    /// Starts one command on the operator's side. Signals reach the command itself.
    pub fn spawn(&self, command: &str) -> Background {
        Background::start(&mut self.outside_command(&["bash", "-c", &format!("exec env {command}")]))
    }

    /// A shell script inside a node.
    pub fn on(&self, node: &str, script: &str) -> Ran {
        Ran::of(self.cluster().command().args(["on", node, "bash", "-eo", "pipefail", "-c", script]))
    }

    /// Applies the shipped RBAC, and writes a kubeconfig whose user is in these of its groups and no other.
    pub fn restricted_kubeconfig(&self, groups: &[&str]) -> String {
        let (name, rbac) = (groups.join("-"), source("packaging/rbac.yaml"));
        let groups: String = groups.iter().map(|group| format!(" --org nodeagent:{group}")).collect();
        self.run(&format!(
            "kubectl apply -f {rbac}; lab on cp kubeadm kubeconfig user --client-name {name}{groups} >{name}.conf"
        ))
        .ok();
        format!("{name}.conf")
    }

    /// Revokes the machines that earlier tests certified and removed, which fleet-wide commands would report.
    pub fn forget_departed(&self) {
        self.run(
            r#"for name in $(nodeagent identity list | awk '$2 ~ /node|enrolling/ && $5 ~ /valid|expiring/ { print $1 }' | sort -u); do
                 kubectl get node $name || nodeagent identity revoke $name --yes || true
               done"#,
        )
        .ok();
    }

    pub fn apply(&self, object: &Value) {
        std::fs::write(self.dir.path().join("object.json"), object.to_string()).expect("writing an object");
        self.run("kubectl apply -f object.json").ok();
    }

    /// One of the files in `tests/faults`.
    pub fn apply_fault(&self, name: &str) {
        self.run(&format!("kubectl apply -f {}", source(&format!("tests/faults/{name}.yaml")))).ok();
    }

    /// A Node with no machine behind it, which goes when the test ends.
    pub fn add_bare_node(&mut self, name: &str) {
        self.more_workers.push(name.into());
        self.apply(&serde_json::json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
    }

    pub fn get(&self, what: &str) -> Value {
        self.run(&format!("kubectl get {what} -o json")).exits(0).json()
    }

    pub fn is_cordoned(&self, node: &str) -> bool {
        self.get(&format!("node {node}"))["spec"]["unschedulable"] == true
    }

    /// Versions and holds of the Kubernetes packages, and their repository.
    pub fn packages(&self, node: &str) -> String {
        let list = "dpkg-query -Wf '${Package} ${Version} ${db:Status-Abbrev}\\n' kubeadm kubectl kubelet";
        self.on(node, &format!("{list}; cat /etc/apt/sources.list.d/*")).ok()
    }

    /// As etcdctl on `cp` lists them.
    pub fn etcd_members(&self) -> String {
        let pki = "/etc/kubernetes/pki/etcd";
        let list = format!("etcdctl --cacert {pki}/ca.crt --cert {pki}/peer.crt --key {pki}/peer.key member list");
        self.on("cp", &format!("{list} | cut -d, -f3 | sort | xargs")).ok()
    }

    fn wait_for_pod_network(&self, node: &str) {
        let pods = format!(
            "kubectl -n kube-system get pods -l controller-revision-hash --field-selector spec.nodeName={node}"
        );
        let ready = format!("{pods} | grep -c '1/1 *Running'");
        eventually("the node's DaemonSet pods run", || self.run(&ready).stdout.trim() == "2");
    }

    /// Proves with a new pod, which `cp` reaches and CoreDNS answers, that the node works at this version and takes pods.
    pub fn assert_serves(&self, node: &str, version: &str) {
        let pod = serde_json::json!({"spec": {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "tolerations": [{"key": "node-role", "operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
        }});
        self.run(&format!(
            "kubectl run serves --image=lab.local/busybox:1 --overrides='{pod}' --command -- httpd -f -p 8080 -h /bin
             kubectl wait --for=condition=Ready pod/serves --timeout=90s"
        ))
        .ok();
        let address = self.run("kubectl get pod serves -o jsonpath={.status.podIP}").ok();
        eventually("the pod answers", || self.on("cp", &format!("curl -sm1 http://{address}:8080/")).code == 0);
        let name = "kubectl exec serves -- nslookup -type=a kubernetes.default.svc.cluster.local";
        eventually("the pod resolves a Service", || self.run(name).stdout.contains("10.96.0.1\n"));
        self.run("kubectl delete pod serves").ok();
        let status = self.get(&format!("node {node}"));
        assert_eq!(status["status"]["nodeInfo"]["kubeletVersion"], format!("v{version}"));
    }

    /// No record, Lease, probe pod, token, secret file or note on the Node is left of a job that has ended. Only
    /// rollouts are kept.
    pub fn assert_nothing_is_left_over(&self) {
        let ours = "kubectl -n nodeagent-system get configmaps,leases,pods -o name | sed '/kube-root-ca/d; /^configmap.rollout/d'";
        assert_eq!(self.run(ours).ok(), "");
        let descriptions = "{{range .items}}{{with .data.description}}{{base64decode .}}{{end}}{{end}}";
        let tokens = self.run(&format!("kubectl -n kube-system get secrets -o go-template='{descriptions}'")).ok();
        assert!(!tokens.contains("nodeagent"), "{tokens}");
        let annotations = self.get("node w1")["metadata"]["annotations"].to_string();
        assert!(!annotations.contains("nodeagent/"), "{annotations}");
        self.on("w1", "test ! -e /var/lib/nodeagent/work; test ! -e /etc/kubernetes/bootstrap-kubelet.conf").ok();
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // A failed test's cluster is not passed on.
            let nodes = self.run("kubectl get nodes,pods -A -o wide --request-timeout=5s").stdout
                + &self.run("kubectl events -A --types=Warning --request-timeout=5s | tail -n 15").stdout;
            let agent = self.on("w1", "journalctl -u nodeagent -n 25 -o short-precise --no-hostname").stdout;
            return eprintln!("{nodes}\n{agent}");
        }
        if !self.is_passed_on {
            return;
        }
        self.more_workers.iter().map(|name| &**name).chain(["w1"]).for_each(|name| self.lab(&["destroy", name]));
        self.run(
            "kubectl delete pdb,deploy,daemonset,statefulset,service --field-selector metadata.name!=kubernetes --wait=false
             kubectl delete pods --all --force --wait=false
             kubectl -n kube-system delete configmap nodeagent-settings --ignore-not-found
             kubectl -n nodeagent-system delete configmap,lease --all",
        )
        .ok();
        if let Some(mut cluster) = self.cluster.take() {
            cluster.untouched_w1 = None;
            IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(cluster);
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(150), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}
