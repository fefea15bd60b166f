//! Where a Windows node gets Kubernetes from: a URL or a folder, laid out like the release downloads.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_proto::{Code, Context, Problem, Result, Version, VersionRequest, causes, redact, without_bom};
use tokio::io::AsyncWriteExt;

use crate::{Paths, files, packages::choice, pattern};

const RELEASES: &str = "https://dl.k8s.io/release";
const SETTING: &str = "kubernetes_binaries";
const ATTEMPTS: u32 = 4;

pub enum Source {
    Url(String),
    Folder(PathBuf),
}

fn place_of(version: &str, name: &str) -> String {
    format!("v{version}/bin/windows/amd64/{name}.exe")
}

/// A file that is not there will not be there in a moment either.
async fn with_retries<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for done in 1..ATTEMPTS {
        match attempt().await {
            Err(problem) if problem.code != Code::VersionUnavailable => {
                tokio::time::sleep(Duration::from_secs(done.into())).await
            }
            outcome => return outcome,
        }
    }
    attempt().await
}

impl Source {
    /// Read at each use, so that a change needs no restart.
    pub fn configured(paths: &Paths) -> Result<Self> {
        let (file, text) = (paths.agent_config(), files::read_text(&paths.agent_config())?.unwrap_or_default());
        let config: toml_edit::DocumentMut = text.parse().context(format!("reading {}", file.display()))?;
        let given = config.get(SETTING).and_then(|value| value.as_str()).unwrap_or(RELEASES).trim();
        match given.to_lowercase().starts_with("http") {
            true => Ok(Self::Url(given.trim_end_matches('/').into())),
            false if Path::new(given).has_root() => Ok(Self::Folder(given.into())),
            false => Err(Problem::blocked(
                format!("{SETTING} in {} is {given:?}", file.display()),
                "give a URL, or a folder's whole path in single quotes",
            )),
        }
    }

    fn name(&self, place: &str) -> String {
        match self {
            Self::Url(url) => redact(&format!("{url}/{place}")),
            Self::Folder(dir) => Paths::at(dir).join(place).display().to_string(),
        }
    }

    fn lacks(&self, place: &str) -> Problem {
        Problem::new(Code::VersionUnavailable, format!("there is no {}", self.name(place)))
            .remedy(format!("check the version, and {SETTING} in the agent's config.toml"))
    }

    async fn get(&self, url: &str, place: &str) -> Result<reqwest::Response> {
        let trouble = |why: String| {
            Problem::blocked(
                format!("cannot fetch {}: {why}", self.name(place)),
                format!("let the node reach it, or set {SETTING}"),
            )
        };
        let client =
            reqwest::Client::builder().connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(30));
        let reply = client.build().context("preparing a download")?.get(format!("{url}/{place}")).send().await;
        let reply = reply.map_err(|error| trouble(causes(&error.without_url())))?;
        match reply.status().as_u16() {
            200 => Ok(reply),
            403 | 404 => Err(self.lacks(place)),
            _ => Err(trouble(reply.status().to_string())),
        }
    }

    async fn text(&self, place: &str) -> Result<String> {
        let read = || async {
            match self {
                Self::Url(url) => {
                    Ok(without_bom(&self.get(url, place).await?.bytes().await.context(self.name(place))?))
                }
                Self::Folder(dir) => files::read_text(&dir.join(place))?.ok_or_else(|| self.lacks(place)),
            }
        };
        with_retries(read).await
    }

    /// From the `.sha256` file beside it, as sha256sum, certutil or Get-FileHash writes one.
    pub async fn checksum(&self, version: &str, name: &str) -> Result<String> {
        let place = place_of(version, name) + ".sha256";
        let found =
            pattern(r"\b[0-9a-fA-F]{64}\b").find(&self.text(&place).await?).map(|it| it.as_str().to_lowercase());
        found.ok_or_else(|| Problem::blocked(format!("{} holds no SHA-256", self.name(&place)), "fetch it again"))
    }

    pub async fn find(&self, request: &VersionRequest) -> Result<String> {
        let ((major, minor), named) = (request.series(), Version::within(&request.to_string()));
        let mut offered: Vec<Version> = match (self, named) {
            // A package's revision means nothing here.
            (_, Some(version)) => return Ok(version.to_string()),
            (Self::Url(_), None) => {
                Vec::from_iter(Version::within(&self.text(&format!("stable-{major}.{minor}.txt")).await?))
            }
            (Self::Folder(dir), None) => {
                let names = files::list(dir)?.into_iter().map(|path| files::name_of(&path));
                names.filter(|name| !name.contains('-')).filter_map(|name| Version::within(&name)).collect()
            }
        };
        offered.sort();
        let offered: Vec<_> = offered.iter().rev().map(ToString::to_string).collect();
        choice::kubernetes(request, &offered, &format!("put it in {}", self.name(&place_of("VERSION", "kubelet"))))
    }

    async fn copy(&self, place: &str, to: &Path) -> Result<()> {
        match self {
            Self::Folder(dir) => {
                let copied = files::unless_missing(tokio::fs::copy(dir.join(place), to).await);
                copied.context(self.name(place))?.map(drop).ok_or_else(|| self.lacks(place))
            }
            Self::Url(url) => {
                let (mut reply, writing) = (self.get(url, place).await?, format!("writing {}", to.display()));
                let mut file = tokio::fs::File::create(to).await.context(&writing)?;
                while let Some(chunk) = reply.chunk().await.context(self.name(place))? {
                    file.write_all(&chunk).await.context(&writing)?;
                }
                file.sync_all().await.context(&writing)
            }
        }
    }

    /// `to` exists only once it is whole and has the right checksum.
    pub async fn fetch(&self, version: &str, name: &str, to: &Path) -> Result<()> {
        let (place, expected, draft) =
            (place_of(version, name), self.checksum(version, name).await?, to.with_extension("part"));
        let attempt = || async {
            self.copy(&place, &draft).await?;
            let file = draft.clone();
            match files::blocking(move || files::sha256(&file)).await? {
                found if found == expected => files::sync(&draft).and_then(|()| files::rename(&draft, to)),
                found => files::remove(&draft).and(Err(Problem::blocked(
                    format!("{} has the SHA-256 {found}, and not {expected}", self.name(&place)),
                    "fetch that file and its checksum again",
                ))),
            }
        };
        with_retries(attempt).await
    }
}
