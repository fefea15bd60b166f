//! What stops a driver from writing once its Lease may have run out.

use std::time::{Duration, Instant, SystemTime};

use nodeagent_proto::{Code, Problem, Result};
use tokio::sync::watch;

/// Shorter than a Lease lasts, so that its holder has stopped before anyone else may begin.
pub(super) const TRUSTED_FOR: Duration = Duration::from_secs(7);

/// When the last renewal was sent. Both clocks, since the monotonic one stands still while a laptop sleeps.
pub(super) type Renewed = (Instant, SystemTime);

pub(super) fn is_trusted((monotonic, wall): Renewed) -> bool {
    monotonic.elapsed().max(wall.elapsed().unwrap_or_default()) < TRUSTED_FOR
}

/// Says whether this driver may still change anything. Its sender is dropped when the Lease is lost.
#[derive(Clone)]
pub struct Fence {
    pub(super) renewals: watch::Receiver<Renewed>,
    pub(super) subject: &'static str,
}

impl Fence {
    fn superseded(&self) -> Problem {
        Problem::new(Code::Superseded, format!("another driver has taken {} over, so this one stopped", self.subject))
            .remedy("nothing, if that driver is still at work; the same command shows whether it finished")
    }

    pub fn is_lost(&self) -> bool {
        self.renewals.has_changed().is_err()
    }

    pub fn is_fresh(&self) -> bool {
        !self.is_lost() && is_trusted(*self.renewals.borrow())
    }

    pub async fn confirm(&self) -> Result<()> {
        let mut renewals = self.renewals.clone();
        while !self.is_fresh() {
            renewals.changed().await.map_err(|_| self.superseded())?;
        }
        Ok(())
    }

    pub async fn lost(&self) -> Problem {
        let mut renewals = self.renewals.clone();
        while renewals.changed().await.is_ok() {}
        self.superseded()
    }
}
