//! Linux's mount table.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use nix::{errno::Errno, mount::MntFlags};
use nodeagent_proto::{Code, Context, Problem, Result};

use super::Mounts;

pub struct MountTable;

/// mountinfo writes space, tab, newline and backslash as `\ooo`, and any other byte as it is.
fn parse(mountinfo: &[u8]) -> Vec<PathBuf> {
    let decode = |mut field: &[u8]| {
        let mut path = Vec::new();
        while let Some((first, rest)) = field.split_first() {
            let octal = rest.get(..3).filter(|_| *first == b'\\').and_then(|digits| str::from_utf8(digits).ok());
            let escaped = octal.and_then(|digits| u8::from_str_radix(digits, 8).ok());
            path.push(escaped.unwrap_or(*first));
            field = &rest[if escaped.is_some() { 3 } else { 0 }..];
        }
        PathBuf::from(OsString::from_vec(path))
    };
    mountinfo
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(|byte| *byte == b' ').nth(4))
        .map(decode)
        .collect()
}

#[async_trait]
impl Mounts for MountTable {
    fn all(&self) -> Result<Vec<PathBuf>> {
        Ok(parse(&std::fs::read("/proc/self/mountinfo").context("reading the mount table")?))
    }

    async fn unmount(&self, point: &Path) -> Result<()> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        let target = point.to_owned();
        // A thread of its own, which can be left behind if the storage never answers.
        std::thread::spawn(move || answer.send(nix::mount::umount2(&target, MntFlags::UMOUNT_NOFOLLOW)));
        match tokio::time::timeout(Duration::from_secs(30), answered).await {
            Ok(Ok(Ok(()) | Err(Errno::EINVAL | Errno::ENOENT))) => Ok(()),
            Ok(Ok(Err(errno))) => {
                Err(Problem::failed(format!("{} cannot be unmounted: {}", point.display(), errno.desc())))
            }
            _ => Err(Problem::new(
                Code::Timeout,
                format!("unmounting {} hangs; its storage may be unreachable", point.display()),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_path_survives_the_kernels_escaping(path in r"(/[a-z04é \t\n\\]{1,6}){1,3}") {
            let escape = |c: char| if " \t\n\\".contains(c) { format!("\\{:03o}", c as u8) } else { c.to_string() };
            let line = format!("1 2 0:3 / {} rw - tmpfs t rw\n", path.chars().map(escape).collect::<String>());
            assert_eq!(parse(line.as_bytes()), [Path::new(&path)]);
        }
    }

    #[test]
    fn escapes_and_raw_bytes_are_decoded() {
        let points = parse(
            b"36 35 98:0 /srv /k/pods/a\\040b\\134040 rw - ext4 /dev/a rw\n37 35 0:1 / /k/\xff rw - tmpfs t rw\n",
        );
        assert_eq!(points[0], Path::new("/k/pods/a b\\040"));
        assert_eq!(points[1].as_os_str().as_bytes(), b"/k/\xff");
    }
}
