//! The same work for many items, side by side. Results come in the items' order.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use nodeagent_client::Client;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

const ASKED_AT_ONCE: usize = 64;
/// With those that hang: a fifth of the largest cluster that Kubernetes supports.
const MOST_OPEN: usize = 1024;
const SILENCE: Duration = Duration::from_millis(500);
const MIRROR_SEATS: usize = 32;
const GREETING: Duration = Duration::from_secs(2);

fn in_order<T>(mut numbered: Vec<(usize, T)>) -> Vec<T> {
    numbered.sort_by_key(|(at, _)| *at);
    numbered.into_iter().map(|(_, result)| result).collect()
}

/// For work that loads something, such as a package mirror: never more than `at_once`.
pub async fn for_each<'a, I, T>(items: &'a [I], at_once: usize, work: impl AsyncFn(&'a I) -> T) -> Vec<T> {
    let numbered = futures::stream::iter(items.iter().enumerate()).map(async |(at, item)| (at, work(item).await));
    in_order(numbered.buffer_unordered(at_once).collect().await)
}

/// For questions to agents. One that many others have overtaken, or that is open through a silence, goes on waiting
/// but gives its place to the next. So agents that hang cost one timeout between them, and a slow fleet is not flooded.
pub async fn ask_each<'a, I, T>(items: &'a [I], ask: impl AsyncFn(&'a I) -> T) -> Vec<T> {
    ask_within(MOST_OPEN, items, ask).await
}

/// The same where nobody waits for the answers, and memory counts for more: each open question takes some 200 KiB.
pub async fn ask_each_sparingly<'a, I, T>(items: &'a [I], ask: impl AsyncFn(&'a I) -> T) -> Vec<T> {
    ask_within(ASKED_AT_ONCE * 2, items, ask).await
}

async fn ask_within<'a, I, T>(most_open: usize, items: &'a [I], ask: impl AsyncFn(&'a I) -> T) -> Vec<T> {
    let numbered = async |at, item| (at, ask(item).await);
    let (mut due, mut open, mut answers) = (items.iter().enumerate(), FuturesUnordered::new(), Vec::new());
    // For each question that holds a place, how many had been answered when it was put.
    let mut places = HashMap::new();
    loop {
        for (at, item) in due.by_ref().take((ASKED_AT_ONCE - places.len()).min(most_open - open.len())) {
            places.insert(at, answers.len());
            open.push(numbered(at, item));
        }
        match timeout(SILENCE, open.next()).await {
            Ok(Some((at, answer))) => {
                answers.push((at, answer));
                places.retain(|other, before| *other != at && answers.len() - *before < ASKED_AT_ONCE * 2);
            }
            Ok(None) => return in_order(answers),
            Err(_) => places.clear(),
        }
    }
}

/// Within [`ask_each`], bounds how many agents use their package mirror at once.
pub struct Mirror(Semaphore);

impl Default for Mirror {
    fn default() -> Self {
        Self(Semaphore::new(MIRROR_SEATS))
    }
}

impl Mirror {
    /// An agent that hangs loads no mirror, and gets no seat: in one, it would hold up the rest for a whole timeout.
    pub async fn seat_for(&self, agent: &Client) -> Option<SemaphorePermit<'_>> {
        let _any_answer = timeout(GREETING, agent.identity()).await.ok()?;
        self.0.acquire().await.ok()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::{Instant, sleep};

    use super::*;

    /// The seconds that 5,000 questions take, and the most that were open at once.
    async fn ask(hangs: impl Fn(usize) -> bool) -> (u64, usize) {
        let (items, open, most, started) = (Vec::from_iter(0..5000), Cell::new(0), Cell::new(0), Instant::now());
        let answers = ask_each(&items, async |item| {
            open.set(open.get() + 1);
            most.set(most.get().max(open.get()));
            sleep(Duration::from_millis(if hangs(*item) { 15_000 } else { 20 })).await;
            open.set(open.get() - 1);
            *item
        });
        assert_eq!(answers.await, items);
        (started.elapsed().as_secs(), most.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenth_hanging_costs_one_timeout_and_a_healthy_fleet_is_not_flooded() {
        assert_eq!(ask(|_| false).await, (1, ASKED_AT_ONCE));
        let (scattered, a_rack) = (ask(|item| item % 10 == 0).await, ask(|item| item < 500).await);
        assert!(scattered.0 < 20 && a_rack.0 < 20, "{scattered:?} {a_rack:?}");
        assert_eq!(ask(|_| true).await.1, MOST_OPEN);
    }
}
