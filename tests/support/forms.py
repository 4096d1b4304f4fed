"""Reads a page's POST forms, and submits them with Django's test client as a browser would."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

from django.test import Client


@dataclass
class HtmlForm:
    page_url: str
    action: str
    values: dict = field(default_factory=dict)  # a list for each field name
    text: str = ""

    def submit(self, client, follow=False, **values):
        headers = {"Referer": f"http://testserver{self.page_url}"}
        return client.post(self.action, self.values | values, follow=follow, headers=headers)


class _FormParser(HTMLParser):
    def __init__(self, page_url):
        super().__init__()
        self.page_url = page_url
        self.forms = []
        self.form = None
        self.select_name = None
        self.textarea_name = None

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        name = attributes.get("name")
        if tag == "form" and attributes.get("method") == "post":
            self.form = HtmlForm(self.page_url, urldefrag(urljoin(self.page_url, attributes.get("action"))).url)
            self.forms.append(self.form)
        elif self.form is None:
            return
        elif tag == "select":
            self.select_name = name
        elif tag == "textarea":
            self.textarea_name = name
        elif tag == "option" and self.select_name:
            if self.select_name not in self.form.values or "selected" in attributes:
                self.form.values[self.select_name] = [attributes["value"]]
        elif tag == "input" and name:
            is_checkable = attributes.get("type") in ("checkbox", "radio")
            if not is_checkable or "checked" in attributes:
                self.form.values.setdefault(name, []).append(attributes.get("value", "on" if is_checkable else ""))

    def handle_data(self, data):
        if self.textarea_name:
            self.form.values[self.textarea_name] = [data.removeprefix("\n")]
        elif self.form:
            self.form.text += data

    def handle_endtag(self, tag):
        if tag == "form":
            self.form = None
        elif tag in ("select", "textarea"):
            self.select_name = self.textarea_name = None


def parse_forms(response):
    parser = _FormParser(response.wsgi_request.get_full_path())
    parser.feed(response.text)
    return parser.forms


def find_form(response, text):
    """Return the first form of the page that contains `text`, such as its button's label."""
    return next(form for form in parse_forms(response) if text in form.text)


def clone_browser(client):
    """Return a client that checks CSRF tokens, and has a copy of the cookies of `client`."""
    clone = Client(enforce_csrf_checks=True)
    for name, cookie in client.cookies.items():
        clone.cookies[name] = cookie.value
    return clone
