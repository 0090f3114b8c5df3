# Sourced by the scripts. PYTHON chooses the interpreter, VENV the folder, and LOCK the pinned versions.
VENV="${VENV:-$PWD/.venv}"

install() {
    [ -f "$VENV/pyvenv.cfg" ] || "${PYTHON:-python3}" -m venv "$VENV"
    programs="$VENV/bin"
    [ -d "$programs" ] || programs="$VENV/Scripts" # on Windows
    PATH="$(cd "$programs" && pwd):$PATH"
    python -m pip install --quiet --disable-pip-version-check --constraint "${LOCK:-requirements.lock}" --editable ".${1:-}"
}
