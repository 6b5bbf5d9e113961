# Sourced by the other scripts. Moves to the checkout and defines `prepare` and `run_named`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The newest PyTensor needs Python 3.12, which may be installed without being the default.
find_python() {
  local candidate
  for candidate in python3.14 python3.13 python3.12 \
      "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1{4,3,2}.*/bin/python3 python3; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "optrules needs Python 3.11 or later, with the venv module." >&2
  return 1
}

# prepare NAME PYTHON PIP_ARGUMENTS...: installs into .venvs/NAME, and points $bin at it.
prepare() {
  bin="$PWD/.venvs/$1/bin"
  echo "Setting up .venvs/$1"
  [ -x "$bin/pip" ] || "$2" -m venv ".venvs/$1"
  "$bin/python" -m pip install --quiet 'pip>=25.1'
  "$bin/python" -m pip install --quiet "${@:3}"
}

# run_named FOLDER DEFAULT [NAME] ARGUMENTS...: runs FOLDER/NAME.py in the prepared environment.
run_named() {
  if [ -f "$1/${3:-}.py" ]; then
    "$bin/python" "$1/$3.py" "${@:4}"
  else
    "$bin/python" "$1/$2.py" "${@:3}"
  fi
}

python="${PYTHON:-$(find_python)}"
