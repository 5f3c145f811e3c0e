"""Fetches and compiles the programs under test."""

import functools
import json
import os
import subprocess
from pathlib import Path

from rocketmq import classpath

SUITE = Path(__file__).resolve().parents[1]
REPOSITORY = SUITE.parents[1]
OUTPUT = SUITE / ".build"
JAVA_SOURCES = SUITE / "clients/java"

# The folder of each Java driver's sources, and its library. `rocketmq-tools` is the client of the
# same version plus the admin client.
JAVA_DRIVERS = {
    "java5": ("plain", "org.apache.rocketmq:rocketmq-tools:5.5.0"),
    "java4": ("plain", "org.apache.rocketmq:rocketmq-tools:4.9.8"),
    "spring": ("spring", "org.apache.rocketmq:rocketmq-spring-boot-starter:2.3.6"),
}
CHECKSTYLE = "com.puppycrawl.tools:checkstyle:10.26.1"
SHORT_LIVED_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m"]


@functools.cache
def apogee() -> Path:
    """The binary that `APOGEE_BIN` names, or else a fresh debug build."""
    if named := os.environ.get("APOGEE_BIN"):
        return Path(named)
    command = ["cargo", "build", "--bin=apogee", "--message-format=json-render-diagnostics"]
    report = subprocess.check_output(command, cwd=REPOSITORY)
    artifacts = map(json.loads, report.splitlines())
    return next(Path(built["executable"]) for built in artifacts if built.get("executable"))


@functools.cache
def java_driver(name: str) -> str:
    """Compiles a driver, with every warning an error, and returns its class path."""
    folder, library = JAVA_DRIVERS[name]
    jars = classpath([library])
    sources = [*JAVA_SOURCES.glob("common/*.java"), *JAVA_SOURCES.glob(f"{folder}/*.java")]
    flags = ["-Xlint:all", "-Werror", "-proc:none", *(f"-J{flag}" for flag in SHORT_LIVED_JVM)]
    subprocess.run(["javac", *flags, "-cp", jars, "-d", OUTPUT / name, *sources], check=True)
    return f"{OUTPUT / name}:{jars}"


@functools.cache
def go_driver() -> Path:
    subprocess.run(["go", "build", "-o", OUTPUT / "go"], cwd=SUITE / "clients/go", check=True)
    return OUTPUT / "go"


def lint_java() -> None:
    for name in JAVA_DRIVERS:
        java_driver(name)
    checkstyle = ["-cp", classpath([CHECKSTYLE]), "com.puppycrawl.tools.checkstyle.Main"]
    arguments = ["-c", str(JAVA_SOURCES / "checkstyle.xml"), str(JAVA_SOURCES)]
    subprocess.run(["java", *SHORT_LIVED_JVM, *checkstyle, *arguments], check=True)
