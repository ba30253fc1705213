"""What `gradkv mem` puts on a terminal and on its page, in forms that tests can read."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
from html.parser import HTMLParser

from program import GRADKV, run

PLAIN_SETTINGS = {"LC_ALL": "C", "TERM": "xterm", "NO_COLOR": ""}
PLAIN = os.environ | PLAIN_SETTINGS


def memory_csv(used, total=None):
    rows = [f"{i}, {mib}" + (f", {total}" if total else "") for i, mib in enumerate(used)]
    header = "index, memory.used [MiB]" + (", memory.total [MiB]" if total else "")
    return "\n".join([header, *rows, ""])


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, *arguments, env=PLAIN, rows=50, columns=80):
        self.master, slave = pty.openpty()
        self.resize(rows, columns)
        command = [GRADKV, "mem", *map(str, arguments)]
        command = ["env", "--default-signal", *command]  # The suite may run under nohup.
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read(self, until=None):
        """Up to the end of the program, or until that text has come."""
        data = b""
        while until is None or until.encode() not in data:
            assert select.select([self.master], [], [], 30)[0], data
            try:
                data += os.read(self.master, 1 << 16)
            except OSError:
                assert until is None, data
                break
        return data.decode().replace("\r\n", "\n")


def on_terminal(*arguments, **options):
    with Terminal(*arguments, **options) as terminal:
        return terminal.read()


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.inside, self.text = tag, dict(attributes), [], ""

    def __getitem__(self, name):
        return self.attributes[name]

    def all(self, tag, attributes=None):
        wanted = (attributes or {}).items()
        return [e for e in self.inside if e.tag == tag and wanted <= e.attributes.items()]

    def one(self, tag, attributes=None):
        (element,) = self.all(tag, attributes)
        return element


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", [])]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, attributes)
        for outer in self.open:
            outer.inside.append(element)
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        for outer in self.open:
            outer.text += data


def read_page(path):
    parser = Parser()
    parser.feed(path.read_text(encoding="utf-8"))
    (page,) = parser.open
    return page


def page_of(text, folder):
    done = run("mem", "-", "--html", folder / "out.html", stdin=text)
    assert done.returncode == 0, done.stderr
    return read_page(folder / "out.html")
