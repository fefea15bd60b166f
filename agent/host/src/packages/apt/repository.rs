//! Carrying the Kubernetes repository from a node to a new machine.

use base64::{Engine, prelude::BASE64_STANDARD};
use nodeagent_proto::{Code, Problem, Repository, Result};
use percent_encoding::percent_decode_str;

use crate::{
    Paths,
    command::Command,
    files,
    packages::sources::{self, Source},
    pattern,
};

const ARMOUR: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";

pub async fn is_present(paths: &Paths) -> Result<bool> {
    let is_per_minor = sources::read_all(paths)?.iter().any(|source| !source.minors().is_empty());
    Ok(is_per_minor || !Command::new("apt-cache", ["madison", "kubelet"]).run().await?.trim().is_empty())
}

/// The line or stanza of the newest minor, and its URL.
fn entry(source: &Source) -> Option<(String, String)> {
    let (_, place) = source.minors().into_iter().max_by_key(|(series, _)| *series)?;
    let (before, after) = source.text.split_at(place.start);
    let [before, after] = [before, after].map(|part| String::from_utf8_lossy(part).replace('\r', ""));
    let border = if source.path.extension()? == "sources" { "\n\n" } else { "\n" };
    let entry = [before.rsplit(border).next()?, after.split(border).next()?].concat();
    Some((entry, [before.rsplit(char::is_whitespace).next()?, after.split(char::is_whitespace).next()?].concat()))
}

fn key_file(entry: &str) -> Option<String> {
    pattern(r"(?im)^[^#\n]*signed-by\s*[=:]\s*(/[^\s\],]+)").captures(entry).map(|found| found[1].into())
}

/// The URL of a Kubernetes repository that names the file of its key, and that file.
pub fn signed_by(source: &Source) -> Option<(String, String)> {
    let (entry, url) = entry(source)?;
    Some((url, key_file(&entry)?))
}

/// The URL, with the login that `auth.conf` has for it.
fn logged_in(paths: &Paths, url: &str) -> Option<String> {
    let parts = files::list(&paths.join("etc/apt/auth.conf.d")).ok()?.into_iter();
    let all = [paths.join("etc/apt/auth.conf")]
        .into_iter()
        .chain(parts.filter(|it| it.extension().is_some_and(|end| end == "conf")));
    let text = all.filter_map(|file| files::read_text(&file).ok()?).collect::<Vec<_>>().join("\n");
    let (bare, entry) =
        (url.split_once("://")?.1, pattern(r"(?m)(?:^|[ \t])machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(\S+)"));
    let live = text.lines().filter(|line| !line.trim_start().starts_with('#')).collect::<Vec<_>>().join("\n");
    let is_for_it = |machine: &str| {
        let rest = url.strip_prefix(machine).or(bare.strip_prefix(machine).filter(|_| url.starts_with("https")));
        rest.is_some_and(|rest| machine.ends_with('/') || rest.starts_with(['/', ':']) || rest.is_empty())
    };
    let [_, user, password] =
        entry.captures_iter(&live).map(|found| found.extract::<3>().1).find(|[machine, ..]| is_for_it(machine))?;
    sources::with_login(url, user, password)
}

/// The URL without its login, and that as an entry of `auth.conf`. In a source, apt would decode it twice.
fn split_login(whole: &str) -> Result<(String, Option<String>)> {
    let Some(found) = pattern(r"^((?-u:\w)+://)([^/:@]*):?([^/@]*)@([^/]+)(.*)").captures(whole) else {
        return Ok((whole.into(), None));
    };
    let [scheme, user, password, host, path] = found.extract().1;
    let [user, password] = [user, password].map(|word| percent_decode_str(word).decode_utf8_lossy());
    if [&user, &password].iter().any(|word| word.contains(|c: char| c.is_whitespace() || c.is_control())) {
        return Err(Problem::invalid("apt takes no login with a space in it", "use another for the repository"));
    }
    let password = if password.is_empty() { String::new() } else { format!(" password {password}") };
    // With the path, the login goes to no other repository of that server. The minor in it will change.
    let url = format!("{scheme}{host}{path}");
    let minor = sources::minors_in(url.as_bytes()).next().map_or(url.len(), |(_, place)| place.start);
    let shared = url.get(url.len() - path.len()..minor).unwrap_or_default();
    let shared = shared.rsplit_once('/').map_or("", |(dirs, _)| dirs);
    let entry = format!("machine {scheme}{host}{shared}/ login {user}{password}\n");
    Ok((url, Some(entry)))
}

fn read(paths: &Paths, source: &Source) -> Option<Repository> {
    let (entry, url) = entry(source)?;
    let key = match key_file(&entry) {
        Some(file) => files::read(&paths.follow(file)).ok()??,
        None => {
            let block = pattern(&format!("(?s){ARMOUR}.*BLOCK-----")).find(&entry)?.as_str().lines();
            block.flat_map(|line| [line.trim().trim_start_matches('.'), "\n"]).collect::<String>().into_bytes()
        }
    };
    Some(Repository { url: logged_in(paths, &url).unwrap_or(url), key: BASE64_STANDARD.encode(key) })
}

pub fn describe(paths: &Paths) -> Result<Repository> {
    let found = sources::read_all(paths)?.iter().find_map(|source| read(paths, source));
    let found = found
        .ok_or_else(|| Problem::new(Code::NotFound, "this node has no per-minor repository that names its key"))?;
    found.check().map(|()| found).map_err(|problem| problem.code(Code::Blocked))
}

pub async fn add(paths: &Paths, repository: &Repository) -> Result<()> {
    repository.check()?;
    let key = sources::decode_key(repository)?;
    let extension = if String::from_utf8_lossy(&key).contains(ARMOUR) { "asc" } else { "gpg" };
    let (key_file, source) = (
        format!("/etc/apt/keyrings/nodeagent-kubernetes.{extension}"),
        paths.join("etc/apt/sources.list.d/nodeagent-kubernetes.list"),
    );
    files::write(&paths.join(&key_file), key, 0o644)?;
    let (url, login) = split_login(&repository.url)?;
    let logins = paths.join("etc/apt/auth.conf.d/nodeagent-kubernetes.conf");
    login.map_or_else(|| files::remove(&logins), |entry| files::write(&logins, entry, 0o600))?;
    files::write(&source, format!("deb [signed-by={key_file}] {url} /\n"), 0o644)?;
    // A fresh image has no lists at all, and the kubelet's dependencies come from the other repositories.
    let updated = Command::new("apt-get", ["update"]).through_proxy(paths).limit(300).run().await;
    updated.map(drop).or_else(|problem| files::remove(&source).and(Err(problem)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_leaves_the_url_for_auth_conf_and_holds_for_every_minor() {
        let (url, entry) = split_login("https://ci:p%40ss%2F%25@m:8443/k8s/v1.32/deb/").unwrap();
        assert_eq!(url, "https://m:8443/k8s/v1.32/deb/");
        assert_eq!(entry.as_deref(), Some("machine https://m:8443/k8s/ login ci password p@ss/%\n"));
        assert_eq!(split_login(&url), Ok((url.clone(), None)));
        assert!(split_login("https://ci:a%0Amachine@m/").is_err());
    }

    #[test]
    fn the_url_and_key_are_found_in_either_form() {
        const URL: &str = "https://mirror.example/core:/stable:/v1.32/deb/";
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        files::write(&paths.join("k.gpg"), "key", 0o644).unwrap();
        let inline = format!("{ARMOUR}\n\nabc\n-----END PGP PUBLIC KEY BLOCK-----\n");
        for (name, text, key) in [
            (
                "a.list",
                format!("deb [signed-by=/other] http://x/ y\r\ndeb [arch=amd64 signed-by=/k.gpg] {URL} /\r\n"),
                Some("key"),
            ),
            (
                "a.sources",
                format!("URIs: http://x/\nSigned-By: /other\n\n#Signed-By: /old\nURIs: {URL}\nSigned-By: /k.gpg\n"),
                Some("key"),
            ),
            (
                "a.sources",
                format!("URIs: {URL}\nSigned-By:\n {ARMOUR}\n .\n abc\n -----END PGP PUBLIC KEY BLOCK-----\n"),
                Some(&*inline),
            ),
            ("a.list", format!("deb [trusted=yes] {URL} /\n"), None),
        ] {
            let expected = key.map(|key| Repository { url: URL.into(), key: BASE64_STANDARD.encode(key) });
            assert_eq!(read(&paths, &Source { path: name.into(), text: text.clone().into() }), expected, "{text}");
        }
    }
}
