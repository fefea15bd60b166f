# shellcheck shell=bash
# Sourced from the top of the repository: installs what building needs on a fresh Debian or Ubuntu machine.

AS_ROOT=()
[ "$(id -u)" = 0 ] || AS_ROOT=(sudo --preserve-env env "PATH=$PATH")

# Arguments are COMMAND:PACKAGE.
need() {
  local pair missing=()
  for pair in "$@"; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  [ ${#missing[@]} != 0 ] || return 0
  command -v apt-get >/dev/null || { echo "the lab needs Debian or Ubuntu; missing: ${missing[*]}" >&2; exit 1; }
  "${AS_ROOT[@]}" sh -c "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq ${missing[*]}" >/dev/null
}

need cc:build-essential curl:curl
PATH=$PATH:$HOME/.cargo/bin
command -v cargo >/dev/null || curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y -q --no-modify-path
NODEAGENT_BINARY=$(realpath -m "${CARGO_TARGET_DIR:-target}/debug/nodeagent")
export NODEAGENT_BINARY

# Side by side: one mostly downloads, the other compiles.
build_lab_and_agent() {
  "${AS_ROOT[@]}" true
  "${AS_ROOT[@]}" tests/lab/lab build &
  cargo build --locked --workspace --bins --examples
  wait $!
}

# A client generator and a fuzzer, which the tests point at the OpenAPI document.
install_api_tools() {
  local venv=${NODEAGENT_BINARY%/*}/python
  cmp -s tests/api/requirements.txt "$venv/requirements.txt" && return
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check -r tests/api/requirements.txt
  cp tests/api/requirements.txt "$venv"
}
