//! Answers of the apiserver that many nodes' plans share.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::OnceCell, time::Instant};

use crate::lock;

/// No longer than planning one node takes anyway.
pub(super) const MOMENT: Duration = Duration::from_secs(2);

type Answer = Arc<OnceCell<Box<dyn Any + Send + Sync>>>;

#[derive(Default)]
pub(super) struct Memory {
    /// It keeps each answer only for a moment.
    pub is_brief: bool,
    /// Each with when a brief memory drops it.
    answers: Mutex<HashMap<String, (Instant, Answer)>>,
}

impl Memory {
    pub fn brief() -> Self {
        Self { is_brief: true, ..Self::default() }
    }

    pub fn clear(&self) {
        lock(&self.answers).clear();
    }

    fn cell(&self, what: String, lasts: Duration) -> Answer {
        let answers = &mut lock(&self.answers);
        if self.is_brief {
            answers.retain(|_, (until, _)| Instant::now() < *until);
        }
        answers.entry(what).or_insert_with(|| (Instant::now() + lasts, Answer::default())).1.clone()
    }
}

/// Only the first to ask looks.
pub(super) fn recall<T: Any + Clone + Send + Sync, F: Future<Output = T>>(
    memory: Option<&Memory>,
    (what, lasts): (String, Duration),
    look: F,
) -> impl Future<Output = T> + use<T, F> {
    // On the heap, or each layer here would hold a copy of it.
    let (cell, look) = (memory.map(|memory| memory.cell(what, lasts)), Box::pin(look));
    async move {
        let Some(cell) = cell else { return look.await };
        let found = cell.get_or_init(|| async { Box::new(look.await) as Box<dyn Any + Send + Sync> }).await;
        found.downcast_ref::<T>().expect("each name is used with one type").clone()
    }
}
