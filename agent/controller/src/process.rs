//! One replica: its probes and metrics, its identity and settings, and the election.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher;
use nodeagent_fleet::{
    Agents, CONTROLLER_NAMESPACE, Cluster,
    cluster::{
        lease::{Holder, Lease},
        watch,
    },
    lock,
    rollout::CONTROLLER_LEASE,
    trust,
};
use nodeagent_proto::{Code, Context, Problem, Result, VERSION};
use sha2::{Digest, Sha256};
use tokio::{net::TcpListener, time::sleep};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

use crate::{
    controller::Controller,
    metrics,
    resources::explain,
    settings::{self, Settings},
    view::Memory,
};

const PAUSE: Duration = Duration::from_secs(1);

pub struct Options {
    pub listen: SocketAddr,
    pub may_rejoin: bool,
    /// The name and address of its own node, if that node's agent has made its image.
    pub image_from: Option<(String, String)>,
}

#[derive(Default)]
struct Replica {
    is_ready: bool,
    leading: Option<Arc<Mutex<Memory>>>,
}

type Shared = Arc<Mutex<Replica>>;

async fn serve(listener: TcpListener, replica: Shared) {
    let ready = async |State(replica): State<Shared>| {
        if lock(&replica).is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let metrics = async |State(replica): State<Shared>| {
        let leading = lock(&replica).leading.clone();
        metrics::render(leading.as_ref().map(|memory| lock(memory)).as_deref())
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let routes =
        Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready)).route("/metrics", get(metrics));
    if let Err(error) = axum::serve(listener, routes.with_state(replica)).await {
        tracing::error!("serving probes: {error}");
    }
}

/// The identity and the settings. They are read through the API, since a mounted Secret lags by a minute or more, and
/// a CA's rotation may be over by then.
#[derive(PartialEq)]
struct Secrets([Option<Secret>; 2]);

impl Secrets {
    const NAMES: [&str; 2] = [trust::controller::SECRET, settings::SECRET];

    async fn read(cluster: &Cluster) -> Result<Self> {
        let api = cluster.within::<Secret>(CONTROLLER_NAMESPACE);
        let (identity, settings) =
            tokio::try_join!(cluster.get(&api, Self::NAMES[0]), cluster.get(&api, Self::NAMES[1]))?;
        Ok(Self(
            [identity, settings].map(|secret| secret.map(|secret| Secret { data: secret.data, ..Secret::default() })),
        ))
    }

    fn open(&self) -> Result<(Agents, Settings)> {
        let missing = || Problem::blocked("the controller has no identity", "run `nodeagent controller install`");
        let identity = trust::controller::parse(self.0[0].as_ref().ok_or_else(missing)?)?;
        let text = self.0[1].as_ref().and_then(|secret| secret.data.as_ref()?.get(settings::KEY));
        let settings = Settings::parse(&String::from_utf8_lossy(text.map_or(&[], |bytes| &bytes.0)))?;
        Ok((Agents::new(identity), settings))
    }

    async fn changed(&self, cluster: &Cluster) {
        let one = |name| {
            watch::events(
                cluster.within::<Secret>(CONTROLLER_NAMESPACE),
                watcher::Config::default().fields(&format!("metadata.name={name}")),
            )
        };
        let mut events = futures::stream::select_all(Self::NAMES.map(one));
        while !(matches!(events.next().await, Some(Ok(_))) && Self::read(cluster).await.is_ok_and(|now| now != *self)) {
        }
    }
}

/// Completes once its node's agent has made an image of another program, as after a `self-update`.
async fn is_replaced(agents: &Agents, (node, address): &(String, String)) {
    let hash = || {
        let mut hash = Sha256::new();
        std::io::copy(&mut std::fs::File::open("/proc/self/exe").ok()?, &mut hash).ok()?;
        Some(hex::encode(hash.finalize()))
    };
    let own = tokio::task::spawn_blocking(hash).await.ok().flatten();
    loop {
        let image = async { agents.client(node, Some(address))?.import_controller_image().await }.await;
        if image.is_ok_and(|image| own.as_ref().is_some_and(|own| *own != image.sha256)) {
            return;
        }
        sleep(PAUSE * 15).await;
    }
}

async fn stand_by(cluster: &Cluster, holder: &Holder) -> Lease {
    loop {
        match Lease::acquire(cluster, CONTROLLER_LEASE, "the controller", holder, |_| {}).await {
            Ok(lease) => return lease,
            Err(problem) if matches!(problem.code, Code::Busy | Code::Unreachable) => {}
            Err(problem) => tracing::warn!("{}", explain(&problem)),
        }
        sleep(PAUSE).await;
    }
}

/// What a replica holds while it leads. It outlives the work, so that it can be let go of in good order.
type Term = Mutex<Option<(Arc<Controller>, Arc<Lease>)>>;

async fn step_down(term: &Term, replica: &Shared) {
    lock(replica).leading = None;
    let held = lock(term).take();
    if let Some((controller, lease)) = held {
        controller.release().await;
        lease.release().await;
    }
}

async fn serve_terms(
    cluster: &Cluster,
    (agents, settings): &(Agents, Settings),
    options: &Options,
    term: &Term,
    replica: &Shared,
) -> Infallible {
    let holder = Holder::for_rollout(&std::env::var("HOSTNAME").unwrap_or("controller".into()));
    loop {
        let lease = Arc::new(stand_by(cluster, &holder).await);
        tracing::info!("leading, as {}", agents.identity.describe());
        let (fenced, clock) = (cluster.fenced(lease.fence.clone()), Arc::new(jiff::Timestamp::now));
        let controller = Arc::new(Controller::new(fenced, agents.clone(), settings.clone(), options.may_rejoin, clock));
        lock(replica).leading = Some(controller.memory.clone());
        *lock(term) = Some((controller.clone(), lease.clone()));
        tokio::select! {
            never = Box::pin(controller.lead(options.image_from.is_some())) => match never {},
            lost = lease.fence.lost() => tracing::warn!("{lost}"),
        }
        step_down(term, replica).await;
    }
}

/// Until `stop` completes, or a new image waits to be started.
pub async fn run(cluster: Cluster, options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let filter = Targets::new().with_default(LevelFilter::WARN).with_target("nodeagent", LevelFilter::INFO);
    // It logs each try while the apiserver is away. What fails for good is logged by its caller.
    let filter = filter.with_target("kube_client", LevelFilter::OFF);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(filter)
        .init();
    let (replica, term) = (Shared::default(), Term::default());
    // A kernel may have no IPv6.
    let without_ipv6 = options.listen.ip().is_unspecified().then(|| ([0, 0, 0, 0], options.listen.port()).into());
    let addresses = Vec::from_iter([options.listen].into_iter().chain(without_ipv6));
    let listener = TcpListener::bind(&*addresses).await.context(format!("listening on {}", options.listen))?;
    tokio::spawn(serve(listener, replica.clone()));
    tracing::info!("nodeagent {VERSION}");
    let work = async {
        loop {
            let secrets = match Secrets::read(&cluster).await {
                Ok(secrets) => secrets,
                Err(problem) => {
                    tracing::warn!("{}", explain(&problem));
                    sleep(PAUSE * 2).await;
                    continue;
                }
            };
            let opened = secrets.open().inspect_err(|problem| tracing::error!("{}", explain(problem)));
            lock(&replica).is_ready = opened.is_ok();
            let Ok(opened) = opened else {
                secrets.changed(&cluster).await;
                continue;
            };
            let replaced = futures::future::OptionFuture::from(
                options.image_from.as_ref().map(|node| is_replaced(&opened.0, node)),
            );
            tokio::select! {
                never = serve_terms(&cluster, &opened, &options, &term, &replica) => match never {},
                () = secrets.changed(&cluster) => tracing::info!("its identity or settings have changed"),
                Some(()) = replaced => return tracing::info!("its node's agent has been updated, so it restarts as that"),
            }
            step_down(&term, &replica).await;
        }
    };
    tokio::select! {
        () = Box::pin(work) => {}
        () = stop => {}
    }
    step_down(&term, &replica).await;
    Ok(())
}
