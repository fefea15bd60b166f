//! Whether a call that has failed is made again, and when.

use std::time::Duration;

use kube::{
    Error,
    api::GetParams,
    core::{Request, Status},
};
use nodeagent_proto::{Code, Problem, Result, causes};
use tokio::time::{Instant, sleep, timeout};

pub(super) const CALL_LIMIT: Duration = Duration::from_secs(20);
/// For an apiserver that refuses a call and does not say that it is ready.
const STARTUP_LIMIT: Duration = Duration::from_secs(60);
/// For an apiserver that asks us to slow down, even before any work has begun.
const THROTTLE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) fn is_denial(status: &Status) -> bool {
    [401, 403].contains(&status.code)
}

pub(super) fn unreachable(server: &str, why: &str) -> Problem {
    Problem::new(Code::Unreachable, format!("cannot reach the apiserver at {server}: {why}"))
        .remedy("check that kubectl works with the same kubeconfig, then run the same command again")
}

type Waiting = dyn Fn(&str) + Send + Sync;

/// Those of one call.
pub(super) struct Tries<'a> {
    client: &'a kube::Client,
    server: &'a str,
    patience: Duration,
    waiting: &'a Waiting,
    started: Instant,
    first_denied: Option<Instant>,
    was_ready: bool,
}

impl<'a> Tries<'a> {
    pub fn new(client: &'a kube::Client, server: &'a str, patience: Duration, waiting: &'a Waiting) -> Self {
        Self { client, server, patience, waiting, started: Instant::now(), first_denied: None, was_ready: false }
    }

    async fn is_ready(&self) -> bool {
        let Ok(request) = Request::new("").get("readyz", &GetParams::default()) else { return false };
        timeout(CALL_LIMIT, self.client.request_text(request)).await.is_ok_and(|answer| answer.is_ok())
    }

    /// Returns a refusal that stands, or else nothing once it is time to try again. No `failure` means no answer.
    pub async fn after(&mut self, failure: Option<Error>) -> Result<Option<Box<Status>>> {
        let (mut patience, mut pause) = (self.patience, Duration::from_millis(500));
        if matches!(&failure, Some(Error::Api(status)) if status.code == 429) {
            // Longer each time, and unevenly, so that calls refused together do not return together.
            let longer = (self.started.elapsed() / 2).clamp(pause, pause * 8);
            (patience, pause) = (patience.max(THROTTLE_LIMIT), longer.mul_f64(rand::random_range(1.0..2.0)));
        }
        let why = match failure {
            // An apiserver that has just started denies everyone until it has read its roles.
            Some(Error::Api(status))
                if is_denial(&status)
                    && !self.was_ready
                    && self.started.elapsed() < patience
                    && self.first_denied.get_or_insert_with(Instant::now).elapsed() < STARTUP_LIMIT =>
            {
                self.was_ready = self.is_ready().await;
                if self.was_ready {
                    return Ok(None);
                }
                "it is not ready yet".to_owned()
            }
            Some(Error::Api(status)) if status.code != 429 && status.code < 500 => return Ok(Some(status)),
            Some(Error::Api(status)) => format!("it answers {}: {}", status.code, status.message),
            Some(error @ (Error::BuildRequest(_) | Error::SerdeError(_) | Error::Auth(_))) => {
                return Err(Problem::failed(causes(&error)));
            }
            Some(error) => causes(&error),
            None => "it does not answer".to_owned(),
        };
        let problem = unreachable(self.server, &why);
        if self.started.elapsed() >= patience {
            return Err(problem);
        }
        (self.waiting)(&format!("waiting: {problem}"));
        sleep(pause).await;
        Ok(None)
    }
}
