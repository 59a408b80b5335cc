"""Using the page as a visitor does, in Chromium or Chrome. Everything is found by its role and its label."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

KEY = "s3cret"
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 640}

# A real drop or paste needs the desktop. This returns whether the browser would go on to its own handling.
_TRANSFER = """(target, [type, files, texts]) => {
  const transfer = new DataTransfer();
  for (const [name, data] of files) transfer.items.add(new File([new Uint8Array(data)], name));
  for (const [format, text] of Object.entries(texts)) transfer.setData(format, text);
  const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
  return target.dispatchEvent(type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options));
}"""


def transfer(target, event, files=None, texts=None):
    """Send a drag's or the clipboard's `event` to `target`, and say whether the page has taken it from the browser."""
    encoded = [(name, list(content)) for name, content in (files or {}).items()]
    return not target.evaluate(_TRANSFER, [event, encoded, texts or {}])


class Visitor:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Question", exact=True)
        self.attachments = page.get_by_role("list", name="Attachments").get_by_role("listitem")
        self.notice = page.get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def pane(self, name):
        return self.page.get_by_role("log", name=name)

    def questions(self, pane="Tuned"):
        return self.pane(pane).get_by_role("article", name="Your message")

    def replies(self, pane="Tuned"):
        return self.pane(pane).get_by_role("article", name="Reply")

    def texts(self, pane="Tuned"):
        """The replies without the notes below them."""
        return self.replies(pane).locator(".text")

    def set_option(self, label, value):
        self.button("Options").click()
        self.page.get_by_label(label, exact=True).fill(str(value))
        self.button("Options").click()

    def set_longest(self, tokens):
        self.set_option("Longest reply, in tokens", tokens)

    def choose(self, files, button="Attach"):
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()])

    def send(self, question, files=None):
        if files:
            self.choose(files)
        self.box.fill(question)
        self.button("Send").click()

    def is_wider_than_the_window(self):
        return self.page.evaluate(
            "[document.body, ...document.querySelectorAll('main > *')].some((part) => part.scrollWidth > innerWidth)"
        )


@contextmanager
def network(url):
    """Another URL for the server at `url`, and an event that breaks every connection to that while it is set."""
    is_down = threading.Event()

    class Relay(BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
                other = {self.request: server, server: self.request}
                while not is_down.is_set():
                    for end in select.select(list(other), [], [], 0.02)[0]:
                        if not (data := end.recv(2**16)):
                            return
                        other[end].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}", is_down
        finally:
            is_down.set()
            relay.shutdown()
