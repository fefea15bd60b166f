//! Access lists that admit only SYSTEM and Administrators.

#![allow(unsafe_code, reason = "the Win32 boundary")]

use std::{
    io,
    os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle},
    path::Path,
    ptr::null_mut,
};

use nodeagent_proto::{Context, Problem, Result};
use walkdir::WalkDir;
use windows_sys::Win32::{
    Foundation::LocalFree,
    Security::{self as security, Authorization as authorization, PSID, SECURITY_ATTRIBUTES},
    Storage::FileSystem::CreateDirectoryW,
    System::Threading::{GetCurrentProcess, OpenProcessToken},
};

use crate::{
    files,
    os::{checked, wide},
};

/// Inherits nothing, and passes itself on to all beneath it.
const ADMINISTRATORS_ONLY: &str = "O:BAD:P(A;OICI;GA;;;SY)(A;OICI;GA;;;BA)";

/// A security descriptor that Windows allocated.
pub(super) struct Descriptor(*mut std::ffi::c_void);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it came from LocalAlloc, or is null.
        unsafe { LocalFree(self.0) };
    }
}

fn from_code(code: u32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.cast_signed())) }
}

impl Descriptor {
    pub fn administrators_only() -> io::Result<Self> {
        let (text, mut found) = (wide(ADMINISTRATORS_ONLY), Self(null_mut()));
        let convert = authorization::ConvertStringSecurityDescriptorToSecurityDescriptorW;
        // SAFETY: `text` ends in a zero, and the output is valid.
        checked(unsafe { convert(text.as_ptr(), authorization::SDDL_REVISION_1, &mut found.0, null_mut()) })
            .map(|()| found)
    }

    /// Valid while `self` lives.
    pub fn attributes(&self) -> SECURITY_ATTRIBUTES {
        SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: self.0,
            bInheritHandle: 0,
        }
    }
}

/// Whether this process runs elevated, or as SYSTEM.
pub fn is_admin() -> bool {
    let (mut sid, mut is_member) = ([0u32; 17], 0);
    let (mut size, sid) = (size_of_val(&sid) as u32, sid.as_mut_ptr().cast());
    // SAFETY: the buffer is of the size given, which holds any SID.
    unsafe {
        security::CreateWellKnownSid(security::WinBuiltinAdministratorsSid, null_mut(), sid, &mut size) != 0
            && security::CheckTokenMembership(null_mut(), sid, &mut is_member) != 0
            && is_member != 0
    }
}

/// # Safety
/// `sid` must be a valid SID.
unsafe fn is_this_user(sid: PSID) -> io::Result<bool> {
    let (mut token, mut user, mut size) = (null_mut(), [0u64; 16], 0);
    // SAFETY: the token is ours to close, and the buffer is aligned and large enough for a TOKEN_USER with its SID.
    unsafe {
        checked(OpenProcessToken(GetCurrentProcess(), security::TOKEN_QUERY, &mut token))?;
        let (token, room) = (OwnedHandle::from_raw_handle(token), size_of_val(&user) as u32);
        checked(security::GetTokenInformation(
            token.as_raw_handle(),
            security::TokenUser,
            user.as_mut_ptr().cast(),
            room,
            &mut size,
        ))?;
        Ok(security::EqualSid(sid, (*user.as_ptr().cast::<security::TOKEN_USER>()).User.Sid) != 0)
    }
}

fn has_trusted_owner(path: &Path) -> io::Result<bool> {
    let (name, mut owner, mut descriptor) = (wide(path), null_mut(), Descriptor(null_mut()));
    let (kind, wanted) = (authorization::SE_FILE_OBJECT, security::OWNER_SECURITY_INFORMATION);
    // SAFETY: `name` ends in a zero, and `owner` points into `descriptor`, which outlives its use.
    unsafe {
        from_code(authorization::GetNamedSecurityInfoW(
            name.as_ptr(),
            kind,
            wanted,
            &mut owner,
            null_mut(),
            null_mut(),
            null_mut(),
            &mut descriptor.0,
        ))?;
        let is = |known| security::IsWellKnownSid(owner, known) != 0;
        Ok(!owner.is_null()
            && (is(security::WinLocalSystemSid) || is(security::WinBuiltinAdministratorsSid) || is_this_user(owner)?))
    }
}

/// An owner can always give itself access again, so what some user has planted is never taken over.
fn check_owner(path: &Path) -> Result<()> {
    if files::unless_missing(has_trusted_owner(path)).context(format!("reading the owner of {}", path.display()))?
        == Some(false)
    {
        let remedy = format!("remove it, or if you trust it, run `takeown /a /r /f \"{}\"`", path.display());
        return Err(Problem::blocked(
            format!("{} belongs to neither Administrators nor SYSTEM", path.display()),
            remedy,
        ));
    }
    Ok(())
}

fn give_to_administrators(path: &Path) -> io::Result<()> {
    let (descriptor, mut owner, mut is_default) = (Descriptor::administrators_only()?, null_mut(), 0);
    let (kind, what) = (authorization::SE_FILE_OBJECT, security::OWNER_SECURITY_INFORMATION);
    // SAFETY: the name ends in a zero, and `owner` points into `descriptor`, which outlives its use.
    unsafe {
        checked(security::GetSecurityDescriptorOwner(descriptor.0, &mut owner, &mut is_default))?;
        from_code(authorization::SetNamedSecurityInfoW(
            wide(path).as_ptr(),
            kind,
            what,
            owner,
            null_mut(),
            null_mut(),
            null_mut(),
        ))
    }
}

/// Makes a directory that only administrators can use. One that exists keeps its access list, if it is theirs.
pub fn make_trusted(dir: &Path) -> Result<()> {
    if !dir.exists() {
        files::make_dir(dir.parent().unwrap_or(dir), 0)?;
        // SAFETY: the name ends in a zero, and the descriptor outlives the call.
        let create = |list: Descriptor| checked(unsafe { CreateDirectoryW(wide(dir).as_ptr(), &list.attributes()) });
        match Descriptor::administrators_only().and_then(create) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.context(format!("creating {}", dir.display()))?,
        }
    }
    check_owner(dir)
}

/// Also restricts one that exists. What the caller owns in it passes to Administrators, whom SYSTEM trusts too.
pub fn make_private(dir: &Path) -> Result<()> {
    make_trusted(dir)?;
    let restrict = |descriptor: Descriptor| {
        let (mut list, mut is_present, mut is_default) = (null_mut(), 0, 0);
        let what = security::DACL_SECURITY_INFORMATION | security::PROTECTED_DACL_SECURITY_INFORMATION;
        // SAFETY: the name ends in a zero, and `list` points into `descriptor`, which outlives its use.
        unsafe {
            checked(security::GetSecurityDescriptorDacl(descriptor.0, &mut is_present, &mut list, &mut is_default))?;
            let kind = authorization::SE_FILE_OBJECT;
            from_code(authorization::SetNamedSecurityInfoW(
                wide(dir).as_ptr(),
                kind,
                what,
                null_mut(),
                null_mut(),
                list,
                null_mut(),
            ))
        }
    };
    Descriptor::administrators_only().and_then(restrict).context(format!("restricting {}", dir.display()))?;
    let entries: Vec<_> = WalkDir::new(dir).max_depth(2).into_iter().flatten().collect();
    entries.iter().try_for_each(|entry| check_owner(entry.path()))?;
    // One that is open elsewhere cannot change hands, and is checked again at the next start.
    entries
        .iter()
        .filter(|entry| !entry.path_is_symlink())
        .for_each(|entry| drop(give_to_administrators(entry.path())));
    Ok(())
}
