"""Uses the playground as a person would."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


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
        with self.page.expect_request(CHAT) as sent:
            act()
        expect(self.reply).to_have_attribute("aria-busy", "false")
        return sent.value.post_data_json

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
