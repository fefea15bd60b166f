//! Calls to the apiserver: retried through an outage, and fenced when they change something.

use std::{any::Any, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Config, Resource,
    api::{ListParams, ObjectList},
    core::{Request, Status},
};
use nodeagent_engine::on_heap;
use nodeagent_proto::{Code, Context, Problem, Result, Version};
use reqwest::header::{CONNECTION, HeaderValue};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::{
    fence::Fence,
    known_as::KnownAs,
    memory::{MOMENT, Memory, recall},
    tries::{self, CALL_LIMIT, Tries},
};

const OUTAGE_LIMIT: Duration = Duration::from_secs(300);
/// Each takes one of the apiserver's few hundred seats, and a connection with up to 1 MiB of buffers.
const CALLS_AT_ONCE: usize = 32;

/// The apiserver's considered answer: a value, or a refusal that trying again would not change.
pub type Answer<T> = Result<T, Box<Status>>;

pub trait Object:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + Sync + 'static> Object for K {}

/// A connection to one cluster's apiserver. Clones share its limit on calls in flight.
///
/// A call is repeated after a 429 and, once work has begun, through an outage, so a write may take effect twice. Under a
/// Lease, no write is sent unless that Lease is known to be held.
#[derive(Clone)]
pub struct Cluster {
    pub client: kube::Client,
    pub known_as: KnownAs,
    patience: Duration,
    waiting: Arc<dyn Fn(&str) + Send + Sync>,
    /// A rollout's Lease, a node's, or both.
    fences: Vec<Fence>,
    calls: Arc<Semaphore>,
    memory: Option<Arc<Memory>>,
    /// The cluster that holds its Machines, if that is another.
    pub management: Option<Arc<Self>>,
}

pub fn refusal(attempt: &str, status: &Status) -> Problem {
    let detail = format!("{attempt}: {}", status.message);
    match status.code {
        401 => Problem::new(Code::Forbidden, detail).remedy("renew the credentials in your kubeconfig"),
        403 => Problem::new(Code::Forbidden, detail).remedy("use a kubeconfig that is allowed to do that"),
        400 => Problem::new(Code::InvalidInput, detail),
        404 => Problem::new(Code::NotFound, detail),
        _ => Problem::failed(detail),
    }
}

impl Cluster {
    pub fn new(mut config: Config) -> Result<Self> {
        nodeagent_pki::install_crypto_provider();
        (config.default_retry, config.connect_timeout) = (false, Some(Duration::from_secs(5)));
        let known_as = KnownAs::of(&config);
        let client = config.try_into().context("using the kubeconfig")?;
        Ok(Self {
            client,
            known_as,
            patience: Duration::ZERO,
            waiting: Arc::new(|_| {}),
            fences: Vec::new(),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            memory: None,
            management: None,
        })
    }

    pub fn server(&self) -> &str {
        &self.known_as.server
    }

    /// For work in progress, which waits out an outage. Before any work has begun, failing at once is kinder.
    pub fn patient(&self, waiting: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { patience: OUTAGE_LIMIT, waiting: Arc::new(waiting), ..self.clone() }
    }

    /// For one preview of many nodes, in which what they all ask is looked up for the first only.
    pub fn remembering(&self) -> Self {
        Self { memory: Some(Arc::default()), ..self.clone() }
    }

    /// For a rollout, whose nodes that start within a moment share what they ask [`Self::recently`].
    pub(crate) fn remembering_briefly(&self) -> Self {
        Self { memory: Some(Arc::new(Memory::brief())), ..self.clone() }
    }

    pub(crate) fn forgetting(&self) -> Self {
        Self { memory: None, ..self.clone() }
    }

    /// After a change that plans must see at once.
    pub(crate) fn forget(&self) {
        self.memory.iter().for_each(|memory| memory.clear());
    }

    pub(crate) fn is_remembering(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| !memory.is_brief)
    }

    /// Shared within a preview.
    pub(crate) fn once<T: Any + Clone + Send + Sync>(
        &self,
        what: impl Into<String>,
        look: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        recall(self.memory.as_deref().filter(|memory| !memory.is_brief), (what.into(), MOMENT), look)
    }

    /// Shared within a preview, and for a moment within a rollout.
    pub(crate) fn recently<T: Any + Clone + Send + Sync>(
        &self,
        what: impl Into<String>,
        look: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        recall(self.memory.as_deref(), (what.into(), MOMENT), look)
    }

    /// The same for a minute, for what is dear to look up and slow to change.
    pub(super) fn lately<T: Any + Clone + Send + Sync>(
        &self,
        what: &str,
        look: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        recall(self.memory.as_deref(), (what.into(), Duration::from_secs(60)), look)
    }

    pub fn fenced(&self, fence: Fence) -> Self {
        Self { fences: [&self.fences[..], &[fence]].concat(), ..self.clone() }
    }

    /// Returns once this driver is sure that it still holds its Lease.
    pub(crate) async fn confirm_lease(&self) -> Result<()> {
        // Time passes while one is waited for, so all are looked at again.
        while let Some(fence) = self.fences.iter().find(|fence| !fence.is_fresh()) {
            (self.waiting)("waiting to renew the Lease");
            let confirmed = timeout(self.patience, fence.confirm()).await;
            confirmed.unwrap_or_else(|_| Err(self.unreachable("the Lease cannot be renewed")))?;
        }
        Ok(())
    }

    pub(crate) fn unreachable(&self, why: &str) -> Problem {
        tries::unreachable(self.server(), why)
    }

    async fn call<T, F: Future<Output = kube::Result<T>>>(
        &self,
        changes: bool,
        call: impl Fn() -> F,
    ) -> Result<Answer<T>> {
        let mut tries = Tries::new(&self.client, self.server(), self.patience, &*self.waiting);
        loop {
            let seat = on_heap(|| self.seat(changes)).await?;
            let failure = match timeout(CALL_LIMIT, call()).await {
                Ok(Ok(value)) => return Ok(Ok(value)),
                Ok(Err(error)) => Some(error),
                Err(_) => None,
            };
            drop(seat);
            if let Some(status) = on_heap(|| tries.after(failure)).await? {
                return Ok(Err(status));
            }
        }
    }

    async fn seat(&self, changes: bool) -> Result<Option<SemaphorePermit<'_>>> {
        let seat = self.calls.acquire().await.ok();
        if changes {
            self.confirm_lease().await?;
        }
        Ok(seat)
    }

    pub async fn read<T, F: Future<Output = kube::Result<T>>>(&self, attempt: &str, call: impl Fn() -> F) -> Result<T> {
        self.call(false, call).await?.map_err(|status| refusal(attempt, &status))
    }

    /// The call may be repeated after it took effect, so callers expect "already exists" and "conflict".
    pub async fn write<T, F: Future<Output = kube::Result<T>>>(&self, call: impl Fn() -> F) -> Result<Answer<T>> {
        self.call(true, call).await
    }

    /// Writes, taking a refusal with one of the `harmless` codes as success.
    pub async fn ensure<T, F: Future<Output = kube::Result<T>>>(
        &self,
        attempt: &str,
        harmless: &[u16],
        call: impl Fn() -> F,
    ) -> Result<()> {
        match self.write(call).await? {
            Err(status) if !harmless.contains(&status.code) => Err(refusal(attempt, &status)),
            _ => Ok(()),
        }
    }

    pub async fn get<K: Object>(&self, api: &Api<K>, name: &str) -> Result<Option<K>> {
        self.read(&format!("reading {} {name}", K::kind(&())), || api.get_opt(name)).await
    }

    pub async fn list<K: Object>(&self, api: &Api<K>, filter: ListParams) -> Result<Vec<K>> {
        self.list_trimmed(api, filter, |_| {}).await
    }

    /// A connection keeps the buffers of its largest answer, so one that has carried a page of Nodes is not used again.
    pub(super) async fn page<K: Object>(&self, api: &Api<K>, page: &ListParams) -> kube::Result<ObjectList<K>> {
        let mut request = Request::new(api.resource_url()).list(page).map_err(kube::Error::BuildRequest)?;
        if K::kind(&()) == "Node" {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.client.request(request).await
    }

    /// Each page loses its managed fields, and what `trim` takes out, before the next is read.
    pub(crate) async fn list_trimmed<K: Object>(
        &self,
        api: &Api<K>,
        filter: ListParams,
        trim: fn(&mut K),
    ) -> Result<Vec<K>> {
        let list = |page: ListParams| async move {
            let mut found = self.page(api, &page).await?;
            for object in &mut found.items {
                object.meta_mut().managed_fields = None;
                trim(object);
            }
            Ok(found)
        };
        self.pages(&format!("listing {}", K::plural(&())), filter, list).await
    }

    pub(crate) async fn pages<T: Clone, F: Future<Output = kube::Result<ObjectList<T>>>>(
        &self,
        attempt: &str,
        filter: ListParams,
        list: impl Fn(ListParams) -> F,
    ) -> Result<Vec<T>> {
        let (mut items, mut page, mut fresh_starts) = (Vec::new(), filter.limit(500), 0..3);
        loop {
            let found = match self.call(false, || list(page.clone())).await? {
                // etcd has compacted the moment that the earlier pages are of.
                Err(status) if status.code == 410 && fresh_starts.next().is_some() => {
                    (items, page.continue_token) = (Vec::new(), None);
                    continue;
                }
                answer => answer.map_err(|status| refusal(attempt, &status))?,
            };
            items.extend(found.items);
            page.continue_token = found.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// The same connection, for the upkeep of a Lease, which no fence may hold up.
    pub(super) fn unfenced(&self) -> Self {
        Self { fences: Vec::new(), ..self.clone() }
    }

    pub fn all<K: Object>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K: Object + Resource<Scope = k8s_openapi::NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub async fn version(&self) -> Result<Version> {
        let said = self.read("reading the apiserver's version", || self.client.apiserver_version()).await?.git_version;
        Version::within(&said).ok_or_else(|| Problem::failed(format!("the apiserver gives its version as {said:?}")))
    }

    /// While control planes differ, a kubelet may meet any of them.
    pub async fn oldest_apiserver(&self) -> Result<Version> {
        let (api, filter) =
            (self.within::<Pod>("kube-system"), ListParams::default().labels("component=kube-apiserver"));
        let look = async { tokio::try_join!(self.version(), self.list(&api, filter)) };
        let (answering, pods) = self.recently("apiservers", look).await?;
        let image = |pod: Pod| Version::of_image(pod.spec?.containers.first()?.image.as_ref()?);
        Ok(pods.into_iter().filter_map(image).fold(answering, Version::min))
    }
}
