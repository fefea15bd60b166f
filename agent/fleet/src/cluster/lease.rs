//! Leases, each of which elects one driver. No clocks are compared to take one: a Lease is dead once it has been seen
//! unchanged for its whole duration, and its holder stops writing sooner than that.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as LeaseObject, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use nodeagent_proto::{Code, Problem, Result};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    client::{Cluster, refusal},
    fence::{Fence, Renewed, TRUSTED_FOR, is_trusted},
};
use crate::{NAMESPACE, lock, random_name};

const DURATION: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(250);
/// On the Lease of a holder that has one node to work on, and so is worth waiting for.
const BRIEF: &str = "nodeagent/single-node";

/// Who asks for a Lease.
#[derive(Clone)]
pub struct Holder {
    pub name: String,
    /// An earlier holder that is known to have stopped, and so is not waited for.
    pub succeeds: String,
    /// It works on one node, where a rollout may take days.
    pub is_brief: bool,
}

impl Holder {
    pub fn for_one_node(who: &str) -> Self {
        Self { name: format!("{who} ({})", random_name(6)), succeeds: String::new(), is_brief: true }
    }

    pub fn for_rollout(who: &str) -> Self {
        Self { is_brief: false, ..Self::for_one_node(who) }
    }

    fn sign(&self, name: &str, mut lease: LeaseObject) -> LeaseObject {
        lease.metadata.name = Some(name.into());
        lease.annotations_mut().insert(BRIEF.into(), self.is_brief.to_string());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.name.clone()),
            lease_duration_seconds: DURATION.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        lease
    }
}

/// A Lease as someone else sees it at one moment.
#[derive(Clone, PartialEq)]
pub(crate) struct Sighting {
    pub holder: String,
    pub is_brief: bool,
    renewed: Option<Timestamp>,
    version: Option<String>,
}

impl Sighting {
    fn of(lease: &LeaseObject) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        Self {
            holder: spec.holder_identity.unwrap_or_default(),
            is_brief: lease.annotations().get(BRIEF).is_some_and(|brief| brief == "true"),
            renewed: spec.renew_time.map(|time| time.0),
            version: lease.resource_version(),
        }
    }

    /// By our clock, which may differ from the holder's.
    fn age(&self) -> Duration {
        self.renewed.map_or(Duration::MAX, |time| Timestamp::now().duration_since(time).unsigned_abs())
    }

    /// A guess that costs no wait. Good for a report, and never for a takeover.
    pub fn seems_alive(&self) -> bool {
        self.age() < DURATION
    }
}

pub(crate) async fn look_at(cluster: &Cluster, name: &str) -> Result<Option<Sighting>> {
    Ok(cluster.get::<LeaseObject>(&cluster.within(NAMESPACE), name).await?.as_ref().map(Sighting::of))
}

/// The Lease, if its holder has only just renewed it or is seen to. Finding that a holder has died takes some seconds.
pub(crate) async fn live_holder(cluster: &Cluster, name: &str) -> Result<Option<Sighting>> {
    let Some(first) = look_at(cluster, name).await? else { return Ok(None) };
    let since = Instant::now();
    while since.elapsed() < if first.seems_alive() { DURATION } else { RENEW_EVERY * 2 } {
        sleep(POLL).await;
        let now = look_at(cluster, name).await?;
        if now.as_ref() != Some(&first) {
            return Ok(now);
        }
    }
    Ok(None)
}

/// As [`live_holder`], but a renewal of a moment ago is believed. So a report can lag a death by one renewal.
pub async fn is_held(cluster: &Cluster, name: &str) -> Result<bool> {
    match look_at(cluster, name).await? {
        None => Ok(false),
        Some(seen) if seen.age() < RENEW_EVERY + POLL => Ok(true),
        Some(_) => Ok(live_holder(cluster, name).await?.is_some()),
    }
}

/// A Lease as its holder last wrote it, which saves a read before the next write. `None` after a write that failed.
type Written = Arc<Mutex<Option<LeaseObject>>>;

struct Renewer {
    written: Written,
    cluster: Cluster,
    name: String,
    holder: Holder,
    renewed: watch::Sender<Renewed>,
}

impl Renewer {
    /// False once the Lease is someone else's.
    async fn renew(&self) -> Result<bool> {
        let api = self.cluster.within::<LeaseObject>(NAMESPACE);
        let known = lock(&self.written).take();
        let found = match known {
            Some(lease) => Ok(Some(lease)),
            None => timeout(TRUSTED_FOR, api.get_opt(&self.name)).await.map_err(Problem::failed)?,
        };
        let sent = (Instant::now(), SystemTime::now());
        match found.map_err(Problem::failed)? {
            Some(lease) if Sighting::of(&lease).holder == self.holder.name => {
                let (lease, options) = (self.holder.sign(&self.name, lease), PostParams::default());
                let written = timeout(TRUSTED_FOR, api.replace(&self.name, &options, &lease)).await;
                match written.map_err(Problem::failed)? {
                    Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {
                        return Box::pin(self.renew()).await;
                    }
                    written => *lock(&self.written) = Some(written.map_err(Problem::failed)?),
                }
            }
            // Nobody can have waited it out, so it was deleted, as when the namespace is pruned.
            None if is_trusted(*self.renewed.borrow()) => {
                let created = self.cluster.store_own(&self.holder.sign(&self.name, LeaseObject::default())).await;
                if !matches!(created, Ok(Ok(_))) {
                    return Ok(false);
                }
            }
            _ => return Ok(false),
        }
        self.renewed.send_replace(sent);
        Ok(true)
    }

    /// Through an outage it keeps trying.
    async fn run(self) {
        let mut pause = RENEW_EVERY;
        loop {
            sleep(pause).await;
            pause = match self.renew().await {
                Ok(false) => return,
                Ok(true) => RENEW_EVERY,
                Err(_) => RENEW_EVERY / 4,
            };
        }
    }
}

/// A Lease that is held, and renewed until it is dropped.
pub struct Lease {
    api: Api<LeaseObject>,
    name: String,
    holder: String,
    renewer: JoinHandle<()>,
    written: Written,
    pub fence: Fence,
    /// The dead holder that was waited out, or empty.
    taken_from: String,
}

impl Lease {
    /// Waits out a dead holder, and refuses a live one as busy. `subject` is what the Lease stands for.
    pub async fn acquire(
        cluster: &Cluster,
        name: &str,
        subject: &'static str,
        holder: &Holder,
        waiting: impl Fn(&str),
    ) -> Result<Self> {
        let api = cluster.within::<LeaseObject>(NAMESPACE);
        let mut first_seen: Option<(Sighting, Instant)> = None;
        // Mostly there is none, and creating it shows that too.
        let mut has_looked = false;
        loop {
            let found = if has_looked { cluster.get(&api, name).await? } else { None };
            let is_others = |seen: &Sighting| !["", &holder.name, &holder.succeeds].contains(&&*seen.holder);
            if let Some(seen) = found.as_ref().map(Sighting::of).filter(is_others) {
                let (first, since) = first_seen.get_or_insert_with(|| (seen.clone(), Instant::now()));
                if *first != seen {
                    return Err(Problem::new(Code::Busy, format!("{} is working on {subject} right now", seen.holder))
                        .remedy("let that command finish, or stop it and run this one again"));
                }
                if since.elapsed() < DURATION {
                    waiting(&format!(
                        "waiting up to {} s for the Lease of {} to run out",
                        DURATION.as_secs(),
                        seen.holder
                    ));
                    sleep(POLL).await;
                    continue;
                }
            }
            let sent = (Instant::now(), SystemTime::now());
            let exists = found.is_some();
            let taken_from = found.as_ref().map(|lease| Sighting::of(lease).holder).unwrap_or_default();
            match cluster.store_own(&holder.sign(name, found.unwrap_or_default())).await? {
                Err(status) if !has_looked || status.code == 409 || (exists && status.code == 404) => has_looked = true,
                Err(status) => return Err(refusal(&format!("taking the Lease of {subject}"), &status)),
                Ok(stored) => {
                    let (renewed, renewals) = watch::channel(sent);
                    let written = Arc::new(Mutex::new(Some(stored)));
                    let renewer = Renewer {
                        cluster: cluster.unfenced(),
                        name: name.into(),
                        holder: holder.clone(),
                        renewed,
                        written: written.clone(),
                    };
                    return Ok(Self {
                        written,
                        api,
                        name: name.into(),
                        holder: holder.name.clone(),
                        renewer: tokio::spawn(renewer.run()),
                        fence: Fence { renewals, subject },
                        taken_from,
                    });
                }
            }
        }
    }

    /// Frees another Lease of the dead holder from whom this one was taken, so that nobody waits it out again.
    pub async fn free_also(&self, name: &str) {
        if !self.taken_from.is_empty() {
            delete_if_held_by(&self.api, name, &self.taken_from, None).await;
        }
    }

    /// Saves the next driver its wait. If this fails, the Lease just runs out.
    pub async fn release(&self) {
        self.renewer.abort();
        let known = lock(&self.written).take();
        delete_if_held_by(&self.api, &self.name, &self.holder, known).await;
    }
}

async fn delete_if_held_by(api: &Api<LeaseObject>, name: &str, holder: &str, mut known: Option<LeaseObject>) {
    let delete = async {
        // A renewal that was on its way may land between the read and the deletion.
        loop {
            let lease = match known.take() {
                Some(lease) => lease,
                None => api.get(name).await.ok().filter(|lease| Sighting::of(lease).holder == holder)?,
            };
            let unchanged = Preconditions { resource_version: lease.resource_version(), uid: lease.uid() };
            match api.delete(name, &DeleteParams::default().preconditions(unchanged)).await {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                _ => return Some(()),
            }
        }
    };
    let _ = timeout(RENEW_EVERY, delete).await;
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewer.abort();
    }
}
