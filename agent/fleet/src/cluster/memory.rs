//! What many nodes' plans all ask of the cluster is looked up for the first of them only.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::OnceCell, time::Instant};

use super::Cluster;
use crate::lock;

/// No longer than planning one node takes anyway.
const MOMENT: Duration = Duration::from_secs(2);

type Answer = Arc<OnceCell<Box<dyn Any + Send + Sync>>>;

#[derive(Default)]
pub(super) struct Memory {
    is_brief: bool,
    /// Each with when it was asked for.
    answers: Mutex<HashMap<String, (Instant, Answer)>>,
}

impl Cluster {
    /// For one preview of many nodes.
    pub fn remembering(&self) -> Self {
        self.with_memory(Some(Memory::default()))
    }

    /// For a rollout, whose nodes that start within a moment share what they ask [`Self::recently`].
    pub(crate) fn remembering_briefly(&self) -> Self {
        self.with_memory(Some(Memory { is_brief: true, ..Memory::default() }))
    }

    pub(crate) fn forgetting(&self) -> Self {
        self.with_memory(None)
    }

    fn with_memory(&self, memory: Option<Memory>) -> Self {
        let mut cluster = self.clone();
        cluster.memory = memory.map(Arc::new);
        cluster
    }

    /// After a change that plans must see at once.
    pub(crate) fn forget(&self) {
        self.memory.iter().for_each(|memory| lock(&memory.answers).clear());
    }

    pub(super) fn is_remembering(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| !memory.is_brief)
    }

    /// Shared within a preview.
    pub(crate) async fn once<T: Any + Clone + Send + Sync>(
        &self,
        what: impl Into<String>,
        look: impl Future<Output = T>,
    ) -> T {
        if self.is_remembering() { self.recently(what, look).await } else { look.await }
    }

    /// Shared within a preview, and for a moment within a rollout.
    pub(crate) async fn recently<T: Any + Clone + Send + Sync>(
        &self,
        what: impl Into<String>,
        look: impl Future<Output = T>,
    ) -> T {
        let Some(memory) = &self.memory else { return look.await };
        let cell = {
            let answers = &mut lock(&memory.answers);
            if memory.is_brief {
                answers.retain(|_, (asked, _)| asked.elapsed() < MOMENT);
            }
            answers.entry(what.into()).or_insert_with(|| (Instant::now(), Answer::default())).1.clone()
        };
        let found = cell.get_or_init(|| async { Box::new(look.await) as Box<dyn Any + Send + Sync> }).await;
        found.downcast_ref::<T>().expect("each name is used with one type").clone()
    }
}
