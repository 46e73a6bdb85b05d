"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from multiprocessing.connection import wait

from .processes import eventually

FLAGS = "--headless --remote-debugging-pipe --no-sandbox --disable-background-networking --disable-component-update"
# It resolves no name, so whatever it might ask of its makers goes nowhere.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PATIENCE = 60  # seconds
DESKTOP = 1360, 820
PHONE = 320, 568


class Browser:
    def __init__(self, profile):
        program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        assert program, "install Chromium"
        command = [program, *FLAGS.split(), OFFLINE, f"--user-data-dir={profile}"]
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "-", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._ids = itertools.count()
        self._unread = b""
        self.events = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.communicate()

    def call(self, method, session=None, **params):
        asked = {"id": next(self._ids), "method": method, "params": params}
        if session:
            asked["sessionId"] = session
        self._process.stdin.write(json.dumps(asked).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != asked["id"]:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert wait([self._process.stdout], PATIENCE), "Chromium does not answer"
            data = os.read(self._process.stdout.fileno(), 2**16)
            assert data, "Chromium has exited"
            self._unread += data
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)


class Tab:
    """Used as a person would use it: with the keyboard and the mouse, and by what can be seen."""

    def __init__(self, browser):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")
        self._session = browser.call("Target.attachToTarget", **self._target, flatten=True)["sessionId"]
        for domain in ("Runtime", "Network", "Page", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(*DESKTOP)

    def close(self):
        self._browser.call("Target.closeTarget", **self._target)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def heard(self, method):
        self._browser.call("Browser.getVersion")  # events are read only on the way to a reply
        events = [event for event in self._browser.events if event.get("sessionId") == self._session]
        return [event["params"] for event in events if event.get("method") == method]

    def requests(self):
        return [sent["request"] for sent in self.heard("Network.requestWillBeSent")]

    def run(self, script):
        outcome = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    # Looking.

    def each(self, selector, expression):
        """The expression's value for each visible `node` that matches."""
        return self.run(f"{_visible(selector)}.map(node => {expression})")

    def text(self, selector):
        return " ".join(self.each(selector, "node.innerText.trim()"))

    def wait_for(self, selector, text=""):
        return self.wait_until(lambda: text in (shown := self.text(selector)) and shown, selector)

    def wait_until(self, condition, selector):
        """If it never holds, the failure says what the selector shows instead."""
        try:
            return eventually(condition)
        except AssertionError as error:
            raise AssertionError(f"{error}; {selector} shows {self.text(selector)[-300:]!r}") from None

    def screenshot(self, path):
        """Of the whole page, even if it is longer than the window."""
        clip = self.run("({x: 0, y: 0, width: innerWidth, height: document.documentElement.scrollHeight, scale: 1})")
        picture = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=clip)
        path.write_bytes(base64.b64decode(picture["data"]))

    # Acting.

    def open(self, url):
        self._load("Page.navigate", url=url)

    def reload(self):
        self._load("Page.reload")

    def _load(self, method, **params):
        loads = len(self.heard("Page.loadEventFired"))
        self.call(method, **params)
        eventually(lambda: len(self.heard("Page.loadEventFired")) > loads)

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def prefer(self, colours):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": colours}])

    def fill(self, selector, text):
        self.run(f"document.querySelector({selector!r}).focus({{preventScroll: true}})")
        self.command("selectAll")
        self.command("deleteBackward")
        self.call("Input.insertText", text=text)

    def enter(self, selector, text):
        self.fill(selector, text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def command(self, name):
        """One of the editor's, such as `paste`."""
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=[name])

    def click(self, label, times=1):
        """On the button with this label. Further clicks land on the same spot, whatever is there by then."""
        boxes = self.run(
            f"""{_visible("button")}.filter(node => node.textContent === {label!r}).map(node => {{
                node.scrollIntoView({{block: "nearest"}});
                return node.getBoundingClientRect().toJSON();
            }})"""
        )
        assert len(boxes) == 1, f"{len(boxes)} buttons say {label!r}"
        (box,) = boxes
        spot = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **spot)


def _visible(selector):
    return f"[...document.querySelectorAll({selector!r})].filter(n => n.checkVisibility({{visibilityProperty: true}}))"
