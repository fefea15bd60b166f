//! The files of an identity directory.

use std::{
    fs::{self, DirBuilder},
    io::{ErrorKind, Write},
    path::Path,
};

use nodeagent_proto::{Context, Result, without_bom};

/// Forgives what editors and pasting do to PEM: byte order marks, CRLF and indentation.
pub(crate) fn read_pem(path: &Path) -> Result<String> {
    let bytes = fs::read(path).context(format!("reading {}", path.display()))?;
    Ok(without_bom(&bytes).lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

/// On Windows it takes its access list from its parent: a user's profile, or the agent's own directory.
pub fn make_private_dir(dir: &Path) -> std::io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(dir)
}

/// Writes a file that only its owner can read, whole or not at all.
pub fn write_private(dir: &Path, name: &str, content: &str) -> Result<()> {
    let write = || {
        make_private_dir(dir)?;
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(dir.join(name))?;
        // Windows cannot open a directory as a file.
        if cfg!(unix) { fs::File::open(dir)?.sync_all() } else { Ok(()) }
    };
    write().context(format!("writing {}", dir.join(name).display()))
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.context(format!("removing {}", path.display())),
    }
}

/// Each block of a PEM text, from its BEGIN line to its END line.
pub(crate) fn blocks(pem: &str) -> impl Iterator<Item = String> {
    pem.split("-----BEGIN").skip(1).map(|rest| {
        let end = rest.find("-----END").and_then(|at| rest[at..].find('\n').map(|length| at + length));
        format!("-----BEGIN{}\n", &rest[..end.unwrap_or(rest.len())])
    })
}
