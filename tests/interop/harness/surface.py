"""What programs can rely on, as lines of text: a change that loses a line breaks a program."""

import html
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from apogee_set import environment
from harness import builds

# Its options and its output are not promised.
UNPROMISED = {"bench", "help"}
FLAG = re.compile(r"^ {2,6}(?:(-\w), )?(--[\w-]+)( ?\[?=?<)?(.*(?:\n {8,}.*)*)", re.MULTILINE)
# Traits that the compiler gives a type, and that differ from one of its versions to the next.
INCIDENTAL = re.compile(r"\b!?(Freeze|\w*UnwindSafe|UnsafeUnpin|StructuralPartialEq) for ")

# Where the types are that are stored, or sent between nodes and to the SDK.
FORMATS = ["broker/src", "common/src", "nameserver/src", "store/src"]
# RocketMQ's own JSON, files that are rebuilt, and a Kafka group's roster.
UNFROZEN = re.compile(
    r"remoting/(bodies|json)|store/src/(index/|ledger|queues|shelves|witness)"
    r"|coordinator/(assignors|classic|identity|incremental|mod)"
)
UNIT_TESTS = re.compile(r"#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{")
SERIALIZED = re.compile(
    r"^#\[derive\([^)]*Deserialize[^)]*\)\]\n((?:#\[.*\]\n)*)(struct|enum) (\w+)"
    r"(.*;$|(?s:.*?)^\})",
    re.MULTILINE,
)


def _help(words: list[str]) -> str:
    command = [str(builds.apogee()), *words, "-h"]
    return subprocess.check_output(command, env=environment(), text=True)


def flags(words: list[str], inherited: frozenset[str] = frozenset()) -> Iterator[str]:
    """Each command with its arguments, and each flag where it first appears."""
    text, name = _help(words), " ".join(["apogee", *words])
    arguments = re.findall(r"^  ([<\[][A-Z_=]+[>\]]\S*)", text, re.MULTILINE)
    yield name
    yield from (f"{name} argument {at} {word}" for at, word in enumerate(arguments, 1))
    own = set()
    for short, long, value, rest in FLAG.findall(text):
        own.add(f"{long}{' VALUE' if value else ''}")
        others = filter(None, [short, *re.findall(r"env:\s+(\w+)", rest)])
        own |= {f"{long} as {other}" for other in others}
    yield from (f"{name} {flag}" for flag in own - inherited)
    for listed in re.findall(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE):
        for word in set(re.findall(r"^  (\S+)", listed, re.MULTILINE)) - UNPROMISED:
            yield from flags([*words, word], inherited | own)


def settings() -> Iterator[str]:
    """Our keys, and those of RocketMQ's that stand for them."""
    server = builds.REPOSITORY / "src/server"
    (keys,) = re.findall(
        r"KEYS: \[.*?= \[(.*?)\];", (server / "settings.rs").read_text(), re.DOTALL
    )
    yield from re.findall(r'"(\w+)"', keys)
    tables = (server / "properties.rs").read_text().split("const REPLACED")[0]
    yield from (f"{theirs} is {ours}" for theirs, ours in re.findall(r'\("(\w+)", "(\w+)"', tables))


def checks() -> set[str]:
    """The names in the manual's tables that the doctor's code has too."""
    root, name = builds.REPOSITORY, r"[a-z]+(?:-[a-z]+)+"
    manual = (root / "docs/doctor.md").read_text() + (root / "docs/cli.md").read_text()
    tables = "".join(re.findall(r"^\| Check \|.*\n(?:\|.*\n)+", manual, re.MULTILINE))
    sources = [*root.glob("broker/src/doctor/*.rs"), root / "client/src/admin/diagnosis.rs"]
    code = "".join(path.read_text() for path in sources)
    return {*re.findall(f"`({name})`", tables)} & {*re.findall(f'"({name})"', code)}


def operations(document: Mapping[str, Any]) -> Iterator[str]:
    """Schemas' names are left out, as no request or answer has them."""

    def fields(schema: Mapping[str, Any], at: str, is_answer: bool) -> Iterator[str]:
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].split("/")[-1]]
        for part in (*schema.get("oneOf", []), *schema.get("allOf", [])):
            yield from fields(part, at, is_answer)
        kinds = schema.get("type", [])
        yield from (f"{at}: {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
        yield from (f"{at} = {word}" for word in schema.get("enum", []))
        for name, field in schema.get("properties", {}).items():
            # An answer may come to have a field always, and a request may come to do without one.
            if (name in schema.get("required", [])) == is_answer:
                yield f"{at}.{name} {'always' if is_answer else 'optional'}"
            yield from fields(field, f"{at}.{name}", is_answer)
        for key, mark in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(inner := schema.get(key), dict):
                yield from fields(inner, at + mark, is_answer)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (name := f"{method.upper()} {path}")
            for it in operation.get("parameters", []):
                optional = "" if it["required"] else "?"
                yield from fields(it["schema"], f"{name} {it['in']} {it['name']}{optional}", False)
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields(body["schema"], f"{name} body", False)
            for status, answer in operation["responses"].items():
                where = "any failure" if "X" in status else f"{name} {status}"
                for kind, body in answer.get("content", {}).items():
                    yield f"{where} is {kind}"
                    yield from fields(body.get("schema", {}), where, True)


def metrics(page: str) -> Iterator[str]:
    yield from re.findall(r"^# TYPE (.*)", page, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+)\{(.*)\} ", page, re.MULTILINE):
        yield from (f"{name} by {label}" for label in re.findall(r'(\w+)="', labels))


def sdk() -> Iterator[str]:
    """Each signature in the SDK's documentation."""
    # The same flags as CI's, so that nothing is done twice.
    command, variables = ["cargo", "doc", "--quiet", "--no-deps"], {"RUSTDOCFLAGS": "-D warnings"}
    subprocess.run(command, cwd=builds.REPOSITORY, env=os.environ | variables, check=True)
    target = builds.REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
    root = target / "doc/apogee_client"
    for page in re.findall(r'<li><a href="([^"#]+\.html)">', (root / "all.html").read_text()):
        kind, name = Path(page).stem.split(".")
        item = "::".join([*Path(page).parent.parts, name])
        text = (root / page).read_text().split('id="blanket-implementations"')[0]
        # What comes through `Deref` is pinned with its own type, and a trait has its own methods.
        text = re.sub(r'id="deref-methods.*?(?=id="trait-implementations")', "", text, flags=re.S)
        own, _, traits = text.partition('id="trait-implementations"')
        declaration, *_ = re.findall(r'<pre class="rust item-decl">(.*?)</pre>', own, re.DOTALL)
        is_open = " that can grow" if "non_exhaustive" in declaration else ""
        yield f"{item}: {kind + is_open if kind in ('struct', 'enum') else _plain(declaration)}"
        found = re.findall(r'<h[34] class="code-header">(.*?)</h[34]>', own, re.DOTALL)
        found += re.findall(r'id="structfield\.\w+".*?<code>(.*?)</code>', own, re.DOTALL)
        lines = [_plain(each) for each in found]
        for variant, field in re.findall(r'id="variant\.(\w+)\.field.*?<code>(.*?)</code>', own):
            lines.append(f"{variant}.{_plain(field)}")
        headers = map(_plain, re.findall(r'class="code-header">(.*?)</h[34]>', traits, re.DOTALL))
        lines += (it for it in headers if re.match(r"impl|type (?!IntoFuture)", it))
        yield from (f"{item}: {line}" for line in lines if not INCIDENTAL.search(line))


def formats() -> Iterator[str]:
    """Bincode goes by order, so a variant has its number, and a struct is one line."""
    files = (path for folder in FORMATS for path in (builds.REPOSITORY / folder).rglob("*.rs"))
    for path in (it for it in files if not UNFROZEN.search(it.as_posix())):
        crate = path.relative_to(builds.REPOSITORY).parts[0]
        source = UNIT_TESTS.split(path.read_text())[0]
        source = re.sub(r" *//.*\n|\bpub(\(\w+\))? ", "", source)
        types = SERIALIZED.findall(source)
        worded = re.findall(r"^words! \{\s+(\w+)((?s:.*?)\})", source, re.MULTILINE)
        for attributes, kind, name, body in [*types, *(("", "enum", *it) for it in worded)]:
            label, parts = " ".join([crate, name, *attributes.split()]), _parts(body)
            if kind == "enum":
                yield from (f"{label} {number}: {part}" for number, part in enumerate(parts))
            elif "serde(default" in attributes:
                # It is JSON, and can grow.
                yield from (f"{label}: {part}" for part in parts)
            else:
                yield f"{label}: {', '.join(parts)}"
        aliases = re.findall(r"^type (\w+) = (.*);", source, re.MULTILINE)
        used = {word for *_, body in types for word in re.findall(r"\w+", body)}
        yield from (f"{crate} {name} is {what}" for name, what in aliases if name in used)


def _parts(body: str) -> list[str]:
    """What the commas part within the outer brackets."""
    parts, depth = [""], 0
    for letter in " ".join(body.split()).rstrip(";")[1:-1].replace(", }", " }"):
        depth += (letter in "<([{") - (letter in ">)]}")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part.strip()]


def _plain(markup: str) -> str:
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
    return " ".join(text.replace("ⓘ", "").split()).replace("( ", "(").replace(", )", ")")
