"""Parses and runs the examples of the README and of docs/. docs/development.md has the conventions."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import uuid
from typing import NamedTuple

import feedline as fl
from support.cluster import find_free_port
from support.servers import ROOT, require_program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

_EXAMPLE = re.compile(
    r"^<!-- set-up\n(?P<set_up>.*?)^-->"
    r"|^(?:<!-- not run: (?P<skip_reason>[^\n]+) -->\n)?[ ]*```(?P<language>\w*)\n(?P<code>.*?)^[ ]*```",
    re.MULTILINE | re.DOTALL,
)


class Example(NamedTuple):
    language: str
    code: str
    #: Why it cannot run in the tests, if so.
    skip_reason: str | None = None

    @property
    def file(self):
        named = re.match(r"# ([\w-]+\.\w+)\n", self.code)
        return named and named[1]

    @property
    def commands(self):
        lines = self.code.replace("\\\n", "").splitlines() if self.language in ("sh", "console") else []
        return [line.removeprefix("$ ") for line in lines if self.language == "sh" or line.startswith("$ ")]


def parse_examples(page):
    return [
        Example("python", match["set_up"])
        if match["set_up"]
        else Example(*match.group("language", "code", "skip_reason"))
        for match in _EXAMPLE.finditer(page.read_text())
    ]


class ExampleRunner:
    """Works in a copy of the checkout's examples, with free ports instead of those in the manual."""

    def __init__(self, directory):
        self.directory, self._server, self._is_default_server = directory, None, False
        self._substitutions = {
            ":7311": f":{find_free_port()}",
            ":7312": f":{find_free_port()}",
            "--bulk-port 7313": f"--bulk-port {find_free_port()}",
            "0.0.0.0": "127.0.0.1",
            "feedline.example.com": "127.0.0.1",
            "/run/feedline": str(directory),
        }
        self.address = _substitute("127.0.0.1:7311", self._substitutions)
        for name in ("examples", "deploy"):
            shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("data"))
        for script in directory.glob("examples/*/*.py"):
            script.write_text(_substitute(script.read_text(), self._substitutions))
        (directory / "bin").mkdir()
        for name, arguments in {"python": "", "feedline": "-m feedline_server"}.items():
            (directory / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            (directory / "bin" / name).chmod(0o755)

    def run_examples(self, steps, substitutions):
        """Runs `steps` on a default server, unless they start one. `substitutions` maps text to its replacement."""
        if substitutions or not self._is_default_server:
            self.stop()
        with fl.Client(self.address) as client:
            for info in client.list() if self._server else ():
                client.delete(info.name, force=True)
            namespace = {"fl": fl, "client": client}
            try:
                for step in steps:
                    self._run_example(
                        step._replace(code=_substitute(step.code, self._substitutions | substitutions)), namespace
                    )
            finally:
                namespace["client"].close()

    def stop(self):
        if self._server:
            self._server.kill()
            self._server.communicate()
        self._server, self._is_default_server = None, False

    def _run_example(self, example, namespace):
        if example.file:
            (self.directory / example.file).write_text(example.code)
        elif example.language == "python":
            self._ensure_server()
            self._run_python(example.code, namespace)
        elif example.language == "yaml":
            self._ensure_server()
            (self.directory / "spec.yaml").write_text(example.code)
            _read_first_element(namespace["client"], self.directory / "spec.yaml")
        for command in example.commands:
            self._run_shell(command)

    def _run_python(self, code, namespace):
        for statement in ast.parse(code).body:
            before = namespace.copy()
            if isinstance(statement, ast.Expr):
                namespace["_"] = eval(compile(ast.Expression(statement.value), "<manual>", "eval"), namespace)
            else:
                exec(compile(ast.Module([statement], []), "<manual>", "exec"), namespace)
            for value in [value for name, value in namespace.items() if before.get(name) is not value]:
                if isinstance(value, fl.Dataset):
                    _read_first_element(namespace["client"], value)
                elif isinstance(value, fl.Client) and isinstance(statement, ast.Assign):
                    value.list()

    def _run_shell(self, command):
        match words := shlex.split(command, comments=True):
            case [".", ".venv/bin/activate"]:
                pass
            case ["pip", "install", *_]:
                extras = re.search(r"\.\[(.*?)\]", command)
                assert not extras or set(extras[1].split(",")) <= set(PROJECT["optional-dependencies"])
            case ["make", target]:
                dry_run = ["make", "--silent", "--dry-run", target, "ARGS="]  # Not those of a `make test` above.
                recipe = subprocess.check_output(dry_run, cwd=ROOT, text=True)
                if target == "serve":
                    self._run_shell(recipe.splitlines()[-1].removeprefix(".venv/bin/"))
            case ["feedline", "serve", *flags]:
                self._start_server(flag for flag in flags if flag != "&")
            case _:
                name = next(word for word in words if re.fullmatch(r"[a-z]+", word))
                if name in ("feedline", "grpcurl"):
                    self._ensure_server()
                if name not in ("feedline", "python"):
                    require_program(name)
                subprocess.run(["bash", "-ec", command], **self._get_process_options(), check=True, timeout=120)

    def _ensure_server(self):
        if not self._server:
            self._start_server([f"--listen={self.address}", f"--listen=unix:{self.directory}/socket"])
            self._is_default_server = True

    def _start_server(self, flags):
        self.stop()
        command = ["feedline", "serve", *flags, f"--parent={os.getpid()}"]
        self._server = subprocess.Popen(command, **self._get_process_options(), stdout=subprocess.PIPE, text=True)
        assert self._server.stdout.readline().startswith("Serving on "), command

    def _get_process_options(self):
        flags = {
            "SERVER": self.address,
            "LISTEN": self.address,
            "STORE": f"stores/{uuid.uuid4().hex}",
            "DATA_ROOT": "examples/data",
            "SECONDS": "0.3",
        }
        path = os.pathsep.join([str(self.directory / "bin"), os.environ["PATH"]])
        variables = {f"FEEDLINE_{flag}": value for flag, value in flags.items()}
        return {"cwd": self.directory, "env": {**os.environ, **variables, "PATH": path}}


def _substitute(text, substitutions):
    for original, replacement in substitutions.items():
        text = text.replace(original, replacement)
    return text


def _read_first_element(client, spec):
    client.create("example", spec, replace=True)
    with client.stream("example") as stream:
        assert next(stream)
