"""Uses the playground as a person would."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
MODELS = "**/v1/models"
# The browser resolves it to 127.0.0.1, as it would a name that its owner has pointed there.
REBOUND_NAME = "page.example"
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 390, "height": 664}


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}


def card(name, **fields):
    usual = {"family": "hermes", "max_model_len": 4096, "input_modalities": ["text"], "tasks": ["generate"]}
    return {"id": name, "parent": None} | usual | fields


def weather_call(city):
    return f"<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': {'city': city}})}\n</tool_call>"


class Playground:
    def __init__(self, page):
        self.page = page
        self.message = self.field("Message")
        self.status = page.locator("#status")
        self.problem = page.locator("#problem")
        self.turns = page.locator(".turn")
        self.reply = page.locator(".turn:last-child .reply")
        self.answer = self.reply.locator(".answer")
        self.reasoning = self.reply.locator(".reasoning .text")
        self.tooltip = page.get_by_role("tooltip")

    def open(self, url):
        self.page.goto(url)
        return self

    def reload(self):
        self.page.reload()
        return self.wait_ready()

    def wait_ready(self):
        expect(self.status).to_have_class("ready")
        return self

    def field(self, label):
        return self.page.get_by_label(label)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def start(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def send(self, text):
        """The body of the request, once its reply is over."""
        return self.exchange(lambda: self.start(text))

    def exchange(self, act):
        body = self.request_of(act)
        self.wait_done()
        return body

    def request_of(self, act):
        with self.page.expect_request(CHAT) as sent:
            act()
        return sent.value.post_data_json

    def wait_done(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def curl_body(self):
        """The request that the composer's Copy as curl shows."""
        command = self.view(self.button("Copy as curl"))
        return json.loads(command[command.index("{") : command.rindex("}") + 1])

    def next_frame(self):
        """Lets the page lay itself out, scroll, and hear of the scrolling."""
        self.page.evaluate("async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame); }")

    def skip_an_hour(self):
        self.page.evaluate(
            "() => { const now = performance.now.bind(performance); performance.now = () => now() + 3.6e6; }"
        )

    def overflow(self):
        """The pixels by which the page could be scrolled sideways."""
        frames = self.page.locator("html, #scroller, #composer").all()
        return max(frame.evaluate("frame => frame.scrollWidth - frame.clientWidth") for frame in frames)

    def view(self, button):
        """The text of the dialog that the button opens."""
        button.click()
        shown = self.page.locator("#viewer-text")
        expect(shown).to_be_visible()
        text = shown.text_content()
        self.page.keyboard.press("Escape")
        return text

    def answer_with(self, *events):
        """Replaces the server's stream, for what a shared server must not be made to do."""
        body = "".join(f"data: {each if each == '[DONE]' else json.dumps(each)}\n\n" for each in events)
        self.page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))

    def list_models(self, cards):
        """Replaces the server's cards. A later change to the list is served too."""
        self.page.route(MODELS, lambda route: route.fulfill(json={"data": cards}))
        return self
