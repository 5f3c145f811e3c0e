"""What it costs to verify every request: by itself, and in a broker beside an open one."""

import secrets
import subprocess
from pathlib import Path

import servers
from classic import Login
from load import Load, Round, offline
from rows import BODY_BYTES, Plan, Series, keep, span, take_turns

SIGNATURE_BODY_BYTES = [BODY_BYTES, 100]
SIGNING_ROWS = ["signature", "signed", "signed-tls"]
ADMIN, USER = "admin", "bench"
# It reads a sample of its messages back, as a group.
RULE = {"effect": "allow", "actions": ["publish", "subscribe"], "resource": "*", "sources": []}


def measure(row: str, binary: Path, data: Path, plan: Plan, series: Series) -> None:
    if row == "signature":
        _signature(binary, plan, series)
    else:
        _sends(row, binary, data, plan, series)


def _signature(binary: Path, plan: Plan, series: Series) -> None:
    for _ in range(plan.rounds):
        for size in SIGNATURE_BODY_BYTES:
            report = offline(binary, f"signature --size {size} --duration {span(plan.seconds / 3)}")
            keep(series, f"signature {size}", Round(report["signature"]))


def _sends(row: str, binary: Path, data: Path, plan: Plan, series: Series) -> None:
    """Both brokers run throughout, and take their rounds in alternating order."""
    password, password_file = secrets.token_hex(16), data / "password"
    password_file.write_text(password)
    tls, trust = _certificate(data) if row == "signed-tls" else ([], {})
    guarding = [*tls, "--admin", ADMIN, "--admin-password-file", str(password_file)]
    with (
        servers.fresh_apogee(data / "open", binary, tls) as unguarded,
        servers.fresh_apogee(data / "guarded", binary, guarding) as guarded,
    ):
        for edit in (
            {"create_user": {"user": USER, "password": password, "role": "user"}},
            {"add_rules": {"user": USER, "rules": [RULE], "replaces": False}},
        ):
            guarded.edit_access(edit, Login(ADMIN, password))
        login = trust | {"APOGEE_PASSWORD": password}
        # The user may not create the topic.
        Load(binary, guarded, login | {"APOGEE_USER": ADMIN}).run("first-send")
        loads = {
            f"unsigned beside {row}": Load(binary, unguarded, trust),
            row: Load(binary, guarded, login | {"APOGEE_USER": USER}),
        }
        take_turns(loads, plan, series)


def _certificate(directory: Path) -> tuple[list[str], dict[str, str]]:
    """A server's flags, and the variables of a client that uses TLS and trusts it."""
    cert, key = str(directory / "cert.pem"), str(directory / "key.pem")
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    making += " -subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
    making += " -addext basicConstraints=critical,CA:FALSE"
    made = subprocess.run([*making.split(), "-out", cert, "-keyout", key], capture_output=True)
    if made.returncode:
        raise RuntimeError(f"openssl made no certificate: {made.stderr.decode()}")
    # The users are made without TLS.
    return ["--tls-cert", cert, "--tls-key", key, "--tls-mode", "optional"], {"APOGEE_TLS_CA": cert}
