# shellcheck shell=bash
# Sourced: installs what building needs on a fresh Debian or Ubuntu machine.

AS_ROOT=()
[ "$(id -u)" = 0 ] || AS_ROOT=(sudo --preserve-env env "PATH=$PATH")

# Arguments are COMMAND:PACKAGE.
need() {
  local pair missing=()
  for pair in "$@"; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  [ ${#missing[@]} != 0 ] || return 0
  command -v apt-get >/dev/null || { echo "this needs Debian or Ubuntu; missing: ${missing[*]}" >&2; exit 1; }
  "${AS_ROOT[@]}" sh -c "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ${missing[*]}" >/dev/null
}

add_rust_target() {
  [ -d "$(rustc --print sysroot)/lib/rustlib/$1" ] || rustup -q target add "$1"
}

need_windows_tools() {
  need x86_64-w64-mingw32-gcc:gcc-mingw-w64-x86-64-win32 wixl:wixl
  add_rust_target x86_64-pc-windows-gnu
}

# Arguments are a directory for them, and their requirements file.
python_tools() {
  cmp -s "$2" "$1/requirements.txt" && return
  need python3:python3
  python3 -c 'import ensurepip' 2>/dev/null || need python3-venv:python3-venv
  python3 -m venv --clear "$1"
  "$1/bin/pip" install -q --disable-pip-version-check -r "$2"
  cp "$2" "$1/requirements.txt"
}

need cc:build-essential curl:curl
PATH=$PATH:$HOME/.cargo/bin
command -v cargo >/dev/null || curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y -q --no-modify-path
