//! A URL keeps its scheme, host and port, and those parts of its path that are known words.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::REDACTED;
use crate::text::pattern;

/// These name a place on the node itself.
const LOCAL_SCHEMES: [&str; 3] = ["unix", "npipe", "file"];
/// Programs link to their manuals there.
const PUBLIC_HOSTS: [&str; 3] = ["kubernetes.io", "pkgs.k8s.io", "dl.k8s.io"];
/// In the apiserver's paths, an object's name follows each.
const COLLECTIONS: [&str; 6] = ["nodes", "csinodes", "namespaces", "leases", "pods", "configmaps"];

/// Of the apiserver, health checks, registries and package repositories.
fn is_known_word(segment: &str) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?x-u)^(?:
              api|apis|[a-z.]+\.k8s\.io|events|services|status|version|query|metrics|healthz?|livez|readyz
              |certificatesigningrequests|csidrivers|runtimeclasses|manifests|blobs|token
              |(?:core|stable|prerelease|addons|isv|kubernetes):?|deb|rpm|apt|yum|linux|windows|debian|ubuntu|centos|rhel
              |dists|pool|main|bin|release|amd64|arm64|x86_64|aarch64|\$basearch|\$releasever|repodata
              |InRelease|Release(?:\.key|\.gpg)?|Packages(?:\.[gx]z)?|repomd\.xml(?:\.key|\.asc)?|stable-1\.\d+\.txt
              |(?:kube(?:let|adm|ctl)|kubernetes-cni|cri-tools|containerd(?:\.io)?)
                (?:[-_][-\d._~+]+(?:amd64|arm64|x86_64|aarch64)?)?(?:\.(?:deb|rpm|exe|sha256))*
              |v\d(?:(?:alpha|beta)\d)?|v?\d{1,2}(?:\.\d{1,3}){1,2}|\.
            )?$",
        )
    });
    WORD.is_match(segment) || COLLECTIONS.contains(&segment)
}

fn reduce_path(path: &str) -> String {
    let segments: Vec<_> = path.split('/').collect();
    let is_apiserver = path.starts_with("/api/v1/") || path.starts_with("/apis/");
    let is_name = |at: usize| is_apiserver && at > 0 && COLLECTIONS.contains(&segments[at - 1]);
    let shown = |(at, segment)| if is_known_word(segment) || is_name(at) { segment } else { REDACTED };
    segments.iter().copied().enumerate().map(shown).collect::<Vec<_>>().join("/")
}

/// `rest` is all that follows `://`.
fn reduce(rest: &str) -> String {
    static PARTS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^([^/?#]*@)?((?:[[:word:].\-[:^ascii:]]*|\[[0-9a-fA-F:.]+\])(?::(?:[0-9]{1,5}|PORT))?)(/[^?#@]*(?-u:@sha256:\w+)?)?([?#][^@]*)?$",
        )
    });
    // An `@` further on may end a password that has a slash in it, so then not even the host is certain.
    let Some(parts) = PARTS.captures(rest) else { return REDACTED.into() };
    let user = parts.get(1).map(|_| format!("{REDACTED}@")).unwrap_or_default();
    let path = parts.get(3).map_or("", |path| path.as_str());
    let path = if PUBLIC_HOSTS.contains(&&parts[2]) { path.into() } else { reduce_path(path) };
    let query = parts.get(4).map(|_| format!("?{REDACTED}")).unwrap_or_default();
    format!("{user}{}{path}{query}", &parts[2])
}

pub(super) fn reduce_all(text: &str) -> String {
    // The punctuation that it ends in belongs to the sentence.
    static URL: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"\b([a-zA-Z][a-zA-Z0-9+]*)://([^\s"`]*[^\s"`\\'.,:;)>])"#));
    let reduced = |url: &Captures<'_>| match LOCAL_SCHEMES.contains(&&url[1]) {
        true => url[0].to_owned(),
        false => format!("{}://{}", &url[1], reduce(&url[2])),
    };
    URL.replace_all(text, reduced).into_owned()
}
