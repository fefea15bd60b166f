//! Where a connection waits until it has earned a place. A newcomer is never turned away: when the lobby is full, the
//! peer that holds the most seats loses its oldest. So idle peers cannot keep a real caller out.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{Limits, lock};

#[derive(Default)]
struct Seats {
    /// By peer, then in order of arrival.
    taken: HashMap<String, BTreeMap<u64, CancellationToken>>,
    count: u32,
    arrivals: u64,
}

impl Seats {
    fn free(&mut self, peer: &str, number: u64) -> Option<CancellationToken> {
        let held = self.taken.get_mut(peer)?;
        let seat = held.remove(&number)?;
        if held.is_empty() {
            self.taken.remove(peer);
        }
        self.count -= 1;
        Some(seat)
    }

    fn evict_one(&mut self) -> Option<()> {
        let oldest =
            self.taken.iter().filter_map(|(peer, held)| Some((held.len(), Reverse(*held.keys().next()?), peer)));
        let (_, Reverse(number), peer) = oldest.max()?;
        self.free(&peer.clone(), number).map(|seat| seat.cancel())
    }
}

pub struct Lobby {
    seats: Arc<Mutex<Seats>>,
    limits: Limits,
    stopping: CancellationToken,
}

pub struct Seat {
    seats: Arc<Mutex<Seats>>,
    peer: String,
    number: u64,
    evicted: CancellationToken,
    deadline: Instant,
}

impl Lobby {
    pub fn new(limits: Limits, stopping: CancellationToken) -> Self {
        Self { seats: Arc::default(), limits, stopping }
    }

    pub fn enter(&self, peer: String) -> Seat {
        let mut seats = lock(&self.seats);
        if seats.count >= self.limits.handshakes.get() {
            seats.evict_one();
        }
        (seats.count, seats.arrivals) = (seats.count + 1, seats.arrivals + 1);
        let (number, evicted) = (seats.arrivals, self.stopping.child_token());
        seats.taken.entry(peer.clone()).or_default().insert(number, evicted.clone());
        Seat { seats: self.seats.clone(), peer, number, evicted, deadline: Instant::now() + self.limits.patience() }
    }
}

impl Seat {
    /// `None` if time ran out, or the seat was lost.
    pub async fn wait<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(tokio::time::timeout_at(self.deadline, work)).await?.ok()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.seats).free(&self.peer, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_address_evicts_only_itself() {
        let limits = Limits { handshakes: 3.try_into().unwrap(), ..Limits::default() };
        let lobby = Lobby::new(limits, CancellationToken::new());
        let caller = lobby.enter("caller".into());
        let flood: Vec<_> = (0..50).map(|_| lobby.enter("flood".into())).collect();
        assert!(!caller.evicted.is_cancelled());
        assert_eq!(flood.iter().position(|seat| !seat.evicted.is_cancelled()), Some(48));
        drop((caller, flood));
        assert!(lock(&lobby.seats).taken.is_empty());
    }
}
