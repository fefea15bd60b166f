//! A Windows machine: Wine, with stand-ins for what cannot run there.

use super::{Lab, built};

const STAND_IN: &str = "../x86_64-pc-windows-gnu/debug/examples/stand-in.exe";

impl Lab {
    /// Also a machine `w1` with no agent: a sound Server 2022 with containerd's program, but not its service.
    /// Scripts on it start in `C:\`.
    pub fn with_windows() -> Self {
        let lab = Self::shared();
        lab.lab(&["create", "w1", "windows"]);
        lab.run(&format!("lab on w1 dd of=stand-in.exe <{}", built(STAND_IN))).ok();
        lab.on(
            "w1",
            r#"mkdir 'Program Files/containerd' && cp stand-in.exe 'Program Files/containerd/containerd.exe'
               cp stand-in.exe windows/system32/WindowsPowerShell/v1.0/powershell.exe
               for service in hns W32Time; do wine sc create $service binPath= 'C:\stand-in.exe --run-service' start= auto; done
               wine sc start W32Time
               wine reg add 'HKLM\SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management\PrefetchParameters' /v BootId /t REG_DWORD /d 7 /f"#,
        )
        .ok();
        lab.set_windows_release(20348, 1);
        lab
    }

    pub fn set_windows_release(&self, build: u32, patch: u32) {
        let values = [
            format!("CurrentBuildNumber /d {build}"),
            format!("UBR /t REG_DWORD /d {patch}"),
            "InstallationType /d Server".into(),
        ];
        let add =
            |value| format!("wine reg add 'HKLM\\SOFTWARE\\Microsoft\\Windows NT\\CurrentVersion' /f /v {value}\n");
        self.on("w1", &values.map(add).concat()).ok();
    }

    /// Lays out stand-ins as the release downloads are, in `releases` on the operator's side.
    pub fn make_windows_releases(&self, versions: &[&str]) {
        self.run(&format!(
            r#"for version in {}; do
                 mkdir -p releases/v$version/bin/windows/amd64
                 for file in releases/v$version/bin/windows/amd64/kube{{adm,let}}.exe; do
                   {{ cat {}; printf '\n%s' $version; }} >$file
                   sha256sum <$file | cut -c-64 >$file.sha256
                 done
               done"#,
            versions.join(" "),
            built(STAND_IN)
        ))
        .ok();
    }

    pub fn broken_windows_agent(&self) -> String {
        built(STAND_IN)
    }

    /// What the stand-ins have recorded since the last call.
    pub fn windows_calls(&self) -> Vec<String> {
        self.on("w1", "cat calls.log; : >calls.log").ok().lines().map(Into::into).collect()
    }
}
