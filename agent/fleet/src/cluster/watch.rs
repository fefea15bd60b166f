//! A live view of some objects, so that waits are watches and not sleeps.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;

use crate::cluster::Object;

/// Lists in pages, then watches. After a failure it carries on, and after an expired watch it lists again.
pub fn events<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static>(
    api: Api<K>,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<Event<K>>> {
    // A short watch bounds how long a dead connection can pass for a quiet one.
    let events = watcher::watcher(api, config.timeout(15)).modify(|object| object.meta_mut().managed_fields = None);
    let paced = events.then(async |event| {
        if event.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        event
    });
    paced.boxed()
}

pub(crate) struct Watch<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    objects: BTreeMap<String, K>,
    relisted: BTreeMap<String, K>,
    pub has_listed: bool,
    /// Why the view may be stale, until the next change.
    pub failure: Option<String>,
}

impl<K: Object> Watch<K> {
    pub fn new(api: Api<K>, config: watcher::Config) -> Self {
        Self {
            events: events(api, config),
            objects: BTreeMap::new(),
            relisted: BTreeMap::new(),
            has_listed: false,
            failure: None,
        }
    }

    pub fn objects(&self) -> impl Iterator<Item = &K> {
        self.objects.values()
    }

    /// Returns after the next change or failure. Safe to cancel.
    pub async fn changed(&mut self) {
        let uid = |object: &K| object.uid().unwrap_or_default();
        loop {
            match self.events.next().await {
                Some(Ok(Event::Init)) => self.relisted.clear(),
                Some(Ok(Event::InitApply(object))) => drop(self.relisted.insert(uid(&object), object)),
                Some(Ok(Event::InitDone)) => break self.objects = std::mem::take(&mut self.relisted),
                Some(Ok(Event::Apply(object))) => break drop(self.objects.insert(uid(&object), object)),
                Some(Ok(Event::Delete(object))) => break drop(self.objects.remove(&uid(&object))),
                Some(Err(error)) => return self.failure = Some(nodeagent_proto::causes(&error)),
                None => return,
            }
        }
        (self.has_listed, self.failure) = (true, None);
    }
}
