# Sourced by the scripts. PYTHON chooses the interpreter, VENV the folder, and LOCK the pinned versions.
VENV="${VENV:-$PWD/.venv}"

install() {
    [ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
    PATH="$(cd "$VENV/bin" && pwd):$PATH"
    python -m pip install --quiet --disable-pip-version-check --constraint "${LOCK:-requirements.lock}" --editable ".${1:-}"
}
