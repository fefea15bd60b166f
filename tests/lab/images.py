"""Writes container image archives from local binaries, since no registry is in reach."""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

LAB = Path(os.environ["LAB"])
ROOT = LAB / "rootfs"
VERSION = "1.32.3"


def inside(*command: str) -> str:
    return subprocess.run(["chroot", ROOT, *command], capture_output=True, text=True).stdout


def with_libraries(*programs: str) -> dict[str, Path]:
    """The node's own programs and their shared libraries, by path in the image."""
    paths = {*programs, *(lib for p in programs for lib in re.findall(r"(/\S+) \(0x", inside("ldd", p)))}
    return {p: ROOT / inside("readlink", "-f", p).strip().lstrip("/") for p in paths}


def add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    info = tarfile.TarInfo(name.lstrip("/"))
    info.size, info.mode = len(data), 0o755
    tar.addfile(info, io.BytesIO(data))


def image(tags: list[str], files: dict[str, Path], command: list[str] | None = None) -> None:
    """An image that brings no shell of its own gets busybox. A tag that begins with / is not the lab's."""
    applets = () if "/bin/sh" in files else ("sh", "sleep", "ip", "httpd", "wget", "cat", "mkdir", "mv", "hostname")
    busybox = {"/bin/busybox": ROOT / "usr/bin/busybox"} if applets else {}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        for name, source in sorted((busybox | files).items()):
            add(layer, name, source.read_bytes())
        for applet in applets:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            layer.addfile(link)
    config = {
        "architecture": os.environ["ARCH"],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"], "Cmd": command},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(buffer.getvalue()).hexdigest()]},
    }
    names = [t[1:] if t.startswith("/") else f"lab.local/{t}" for t in tags]
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": names}]
    with tarfile.open(LAB / "images" / (tags[0].split(":")[0] + ".tar"), "w") as archive:
        add(archive, "layer.tar", buffer.getvalue())
        add(archive, "config.json", json.dumps(config).encode())
        add(archive, "manifest.json", json.dumps(manifest).encode())


def kubernetes(name: str) -> dict[str, Path]:
    return {f"/usr/local/bin/{name}": LAB / f"k8s-{VERSION}/bin/{name}"}


(LAB / "images").mkdir(exist_ok=True)
IDLE = ["sh", "-c", "trap exit TERM INT; while :; do sleep 3600 & wait; done"]
XTABLES = [f"/{p.relative_to(ROOT)}" for p in ROOT.glob("usr/lib/*/xtables/*.so")]
NETFILTER = [f"/usr/sbin/{t}tables{s}" for t in ("ip", "ip6") for s in ("", "-save", "-restore")]

image(["pause:3.10", "busybox:1", "busybox:2", "/busybox:1.37"], {}, IDLE)
image(["only-a-shell:1"], with_libraries("/bin/sh"))
image(["etcd:3.5.16-0"], with_libraries("/usr/bin/etcd", "/usr/bin/etcdctl"))
for component in ("kube-apiserver", "kube-controller-manager", "kube-scheduler"):
    image([f"{component}:v{VERSION}"], kubernetes(component))
image([f"kube-proxy:v{VERSION}"], kubernetes("kube-proxy") | with_libraries(*NETFILTER, *XTABLES, "/usr/sbin/conntrack"))
image(["pod-network:1"], kubernetes("kubectl") | with_libraries("/usr/bin/env"))
