//! Enrolling a machine that was started with a token.

use jiff::Timestamp;
use nodeagent_client::Client;
use nodeagent_pki::{Expected, Ledger};
use nodeagent_proto::{Code, Problem, Result, Serial};

use super::Adopter;

impl Adopter {
    fn candidate(&self, name: &str, address: Option<&str>, token: &Serial) -> Result<Client> {
        self.agents.reach(Expected { node: name.to_owned(), token: Some(token.clone()) }, address)
    }

    /// Which of the tokens that were made for this name the machine holds. `None` if none was made.
    pub(super) async fn find_token(&self, name: &str, address: Option<&str>) -> Option<Result<Serial>> {
        let tokens = match Ledger::of(&self.home).tokens_of(name) {
            Ok(tokens) => tokens,
            Err(problem) => return Some(Err(problem)),
        };
        let (newest, mut failure) = (tokens.last()?.facts.not_after, None);
        let again = format!("make a new one with `nodeagent identity token {name}`, and install the agent with it");
        for token in tokens.iter().rev().map(|token| &token.facts).filter(|token| token.not_after > Timestamp::now()) {
            match async { self.candidate(name, address, &token.serial)?.identity().await }.await {
                Ok(_) => return Some(Ok(token.serial.clone())),
                Err(problem) if problem.code == Code::Certificate => failure = failure.or(Some(problem.remedy(&again))),
                Err(problem) => return Some(Err(problem)),
            }
        }
        let expired = || Problem::blocked(format!("its enrolment token expired at {newest:.0}"), again);
        Some(Err(failure.unwrap_or_else(expired)))
    }

    pub(super) async fn enrol(&self, name: &str, address: Option<&str>, token: &Serial) -> Result<()> {
        let (agent, authority) = (self.candidate(name, address, token)?, self.authority()?);
        let request = agent.request_key().await?;
        authority.spend_token(token, &request)?;
        let given = self.agents.addresses.get(name).map(|given| given.host());
        let addresses: Vec<_> = given.into_iter().chain(address).map(str::to_owned).collect();
        agent.grant(&authority.grant_node(name, &addresses, &request)?).await.map(drop)
    }
}
