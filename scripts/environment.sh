# Sourced by the other scripts. `use_environment FOLDER REQUIREMENT...` makes a virtual environment, brings it
# up to date with setup.py, and activates it. It installs with uv if that is on the PATH, which is quicker.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version >/dev/null 2>&1; then
  echo "Spark needs Java, and none was found. Install a JDK, version 17 or 21" \
    "(apt install openjdk-17-jdk-headless, or brew install openjdk@17), or point JAVA_HOME at one." >&2
  exit 1
fi

use_environment() {
  local folder=$1 python=${PYTHON:-python3} minor=${LEAST_MINOR:-11} wanted
  shift
  if ! "$python" -c "import sys; sys.exit(sys.version_info < (3, $minor))"; then
    echo "This needs Python 3.$minor or newer, and $python is not. Point PYTHON at one." >&2
    exit 1
  fi
  [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
  source "$folder/bin/activate"
  wanted="$* $(cksum <setup.py)"
  if ! grep -qxF -- "$wanted" "$folder/installed" 2>/dev/null; then
    if command -v uv >/dev/null; then UV_NATIVE_TLS=1 uv pip install --quiet --compile-bytecode "$@"; else pip install "$@"; fi
    echo "$wanted" >>"$folder/installed"
  fi
}
