//! Where an agent is, and the way to it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use nodeagent_proto::{DEFAULT_PORT, Problem, Result};
use reqwest::Url;

/// `HOST`, `HOST:PORT`, or either with an IPv6 address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(pub(crate) Url);

impl Address {
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }
}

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
        write!(f, "{}:{}", self.host(), self.0.port_or_known_default().unwrap_or_default())
    }
}

/// A bastion: `socks5://HOST:PORT`, as `ssh -D` offers, or `http://HOST:PORT`. TLS passes through it unopened.
#[derive(Clone)]
pub struct Proxy(pub(crate) Url);

impl FromStr for Proxy {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let is_usable = |url: &Url| ["socks5", "socks5h", "http"].contains(&url.scheme()) && url.has_host();
        // Not quoted: it may hold a password.
        Url::parse(text.trim()).ok().filter(is_usable).map(Self).ok_or_else(|| {
            Problem::invalid("a proxy is socks5://HOST:PORT or http://HOST:PORT", "give it in one of those forms")
        })
    }
}

impl fmt::Display for Proxy {
    /// Without its password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.0.scheme(), self.0.host_str().unwrap_or_default())?;
        self.0.port().map_or(Ok(()), |port| write!(f, ":{port}"))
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
