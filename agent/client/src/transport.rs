//! HTTP to an agent, with every failure turned into a [`Problem`] that names the cause.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    path::Path,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use nodeagent_pki::Identity;
use nodeagent_proto::{Code, Context, DEFAULT_PORT, Problem, Result, causes};
use reqwest::{ClientBuilder, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use tokio::{io::AsyncReadExt, net::TcpStream};
use tokio_rustls::TlsConnector;

/// `HOST`, `HOST:PORT`, or either with an IPv6 address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Url);

impl FromStr for Address {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let bare = text.trim().trim_start_matches("https://").trim_end_matches('/');
        let with_port = match bare.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
            Err(_) if bare.contains(':') => bare.to_owned(),
            Err(_) => format!("{bare}:{DEFAULT_PORT}"),
        };
        let url = Url::parse(&format!("https://{with_port}/v1"))
            .ok()
            .filter(|_| !bare.contains(['/', '@', '?', '#']) && !bare.ends_with(':'));
        url.map(Self).ok_or_else(|| {
            Problem::invalid(
                format!("{text:?} is not ADDRESS or ADDRESS:PORT"),
                "give it as 192.0.2.7 or 192.0.2.7:10280",
            )
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.host_str().unwrap_or_default(), self.0.port_or_known_default().unwrap_or_default())
    }
}

#[derive(Clone)]
pub struct Transport {
    http: reqwest::Client,
    base: Url,
    place: String,
    if_unreachable: &'static str,
    tls: Option<TlsConnector>,
}

fn builder() -> ClientBuilder {
    nodeagent_pki::install_crypto_provider();
    // Proxy variables are for the internet. Keepalives find a node that lost power in the middle of a call.
    let probes = Duration::from_secs(2);
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    builder
        .connect_timeout(Duration::from_secs(5))
        .tcp_keepalive(probes)
        .tcp_keepalive_interval(probes)
        .tcp_keepalive_retries(4)
}

impl Transport {
    pub fn remote(identity: &Identity, node: &str, address: &Address) -> Result<Self> {
        let tls = nodeagent_pki::client_config(identity, node)?;
        let http = builder().tls_backend_preconfigured(tls.clone()).build();
        Ok(Self {
            tls: Some(Arc::new(tls).into()),
            http: http.context("configuring TLS")?,
            base: address.0.clone(),
            place: address.to_string(),
            if_unreachable: "check that the node is up, that `systemctl status nodeagent` there shows it running, and that the port is open",
        })
    }

    pub fn local(socket: &Path) -> Result<Self> {
        Ok(Self {
            http: builder().tls_certs_only([]).unix_socket(socket).build().context("configuring the local client")?,
            base: Url::parse("http://localhost/v1").context("the local address")?,
            place: socket.display().to_string(),
            if_unreachable: "start it with `sudo nodeagent install`, or name a node",
            tls: None,
        })
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        self.http.request(method, url)
    }

    pub fn unreachable(&self, why: impl fmt::Display) -> Problem {
        Problem::new(Code::Unreachable, format!("cannot reach the agent at {}: {why}", self.place))
            .remedy(self.if_unreachable)
    }

    pub fn explain(&self, error: &reqwest::Error) -> Problem {
        if let Some(problem) = nodeagent_pki::explain_tls_error(error) {
            return problem.during(format!("at {}", self.place));
        }
        let root = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
        self.unreachable(if error.is_timeout() {
            "it does not answer".to_owned()
        } else {
            root.map(causes).unwrap_or_default()
        })
    }

    /// In TLS 1.3 a refusal of our certificate comes after the handshake. If it beats our request, the HTTP library
    /// reports only a closed connection, so we shake hands again just to hear it.
    async fn hear_refusal(&self) -> Option<Problem> {
        let (tls, stream) = (self.tls.as_ref()?, TcpStream::connect(&self.place).await.ok()?);
        let mut stream = tls.connect("agent".try_into().ok()?, stream).await.ok()?;
        let refusal = nodeagent_pki::explain_tls_error(&stream.read_u8().await.err()?)?;
        Some(refusal.during(format!("at {}", self.place)))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) => {
                let problem = self.explain(&error);
                if problem.code != Code::Unreachable || error.is_connect() || error.is_timeout() {
                    return Err(problem);
                }
                let refusal = tokio::time::timeout(Duration::from_secs(1), self.hear_refusal()).await;
                return Err(refusal.ok().flatten().unwrap_or(problem));
            }
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(response
            .json()
            .await
            .unwrap_or_else(|_| Problem::failed(format!("the agent at {} answers {status}", self.place))))
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(|error| self.explain(&error))?;
        serde_json::from_slice(&body)
            .context("reading the agent's answer")
            .map_err(|problem| problem.remedy("use a nodeagent as new as the agent"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_socket_address_reads_back_as_itself(ip: IpAddr, port in 1..u16::MAX) {
            let given = SocketAddr::new(ip, port);
            assert_eq!(given.to_string().parse::<Address>()?.to_string().parse(), Ok(given));
        }
    }

    #[test]
    fn addresses_get_the_standard_port_unless_they_have_one() {
        for (text, meant) in [
            ("192.0.2.7", "192.0.2.7:10280"),
            ("https://w1.example:443/", "w1.example:443"),
            ("2001:db8::1", "[2001:db8::1]:10280"),
            ("[2001:db8::1]", "[2001:db8::1]:10280"),
            ("[2001:db8::1]:9", "[2001:db8::1]:9"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meant);
        }
        for text in ["", "w1:", "w1:port", "w1:70000", "user@w1", "w1/path", "a b"] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
