"""The page at `/`, in a tab of a browser."""

import contextlib
import json

from .browser import Tab

WORDS = {"guided_regex": "([a-z]{3,8} ){100000}"}  # more than any answer has room for
ENDLESS = WORDS | {"max_tokens": None}


class Page(Tab):
    def visit(self, server):
        self.open(server.url)
        self.wait_for("#status", "live")

    def steer(self, **fields):
        """Adds fields to the page's requests until it is reloaded: a random model must be told what to say."""
        self.run(
            f"""window.plainFetch ??= fetch;
            window.fetch = (path, options) => {{
                const body = options.body && JSON.stringify({{...JSON.parse(options.body), ...{json.dumps(fields)}}});
                return plainFetch(path, {{...options, body}});
            }}"""
        )

    def send(self, text):
        self.enter("#prompt", text)

    def ask(self, question, answer=None):
        """Returns the line under the answer, once it is complete."""
        if answer is not None:
            self.steer(guided_choice=[answer])
        answered = self.answered()
        self.send(question)
        return self.wait_for_answer(answered + 1)

    def ask_for_many_tokens(self, server, count):
        """It waits for each hundred tokens by themselves, so that only a stall fails, and a slow machine does not."""

        def generated():
            return server.http.get("/live").json()["totals"]["generated"]

        before = generated()
        self.send("Hello")
        for goal in range(before, before + count, 100):
            self.wait_until(lambda goal=goal: generated() > goal, "#messages")
        return self.wait_for_answer()

    def answered(self):
        return self.text(".assistant small").count("from the cache")

    def wait_for_answer(self, count=1):
        self.wait_until(lambda: self.answered() == count, "#messages")
        return self.each(".assistant small", "node.innerText")[-1]

    def sent(self):
        """The bodies of the page's requests for answers."""
        return [json.loads(request["postData"]) for request in self.requests() if request["method"] == "POST"]

    def draft(self):
        return self.run("document.getElementById('prompt').value")

    def clipped(self):
        """The elements whose content is wider than they are. Only code and tables may scroll sideways."""
        overflows = "node.clientWidth && node.scrollWidth > node.clientWidth + 1"
        found = self.each("html, body *:not(pre, table)", f"{overflows} && node.cloneNode().outerHTML")
        return list(filter(None, found))


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
