import pytest

from tests.support.forms import find_form
from tests.support.pages import get_page_url
from tests.support.steps import make_model_step
from tracker.alerts.models import Channel
from tracker.dashboard.forms.editing import CONFLICT_MESSAGE


@pytest.fixture
def edit_page(project, api, admin):
    body = {"kind": "email", "url": "smtp://s3cret.example.com", "username": "s3cret", "password": "s3cret"}
    channel = api.post("/channels", body | {"sender": "a@example.com", "recipients": ["b@example.com", "c@x.org"]})
    return admin.get(get_page_url("channel", project, channel["id"]))


def test_edit_keeps_and_hides_the_stored_secrets(admin, edit_page):
    stored_secrets = Channel.objects.get().secrets
    form = find_form(edit_page, "Save")
    assert "s3cret" not in edit_page.text
    assert form.values["recipients"] == ["b@example.com, c@x.org"]
    form.submit(admin, recipients="d@example.com")
    assert Channel.objects.get().secrets == stored_secrets | {"recipients": ["d@example.com"]}


def test_new_mail_server_needs_its_password_or_no_login(admin, edit_page):
    form = find_form(edit_page, "Save")
    response = form.submit(admin, url="other.example.com")
    assert list(response.context["form"].errors) == ["password"]
    assert "s3cret" not in response.text
    form.submit(admin, url="other.example.com", remove_login="on")
    assert "s3cret" not in str(Channel.objects.get().secrets)


def test_password_is_not_saved_for_a_server_that_another_admin_has_replaced(api, admin, edit_page):
    api.patch(f"/channels/{Channel.objects.get().id}", {"url": "smtp://other.example.com", "password": "s3cret-2"})
    response = find_form(edit_page, "Save").submit(admin, password="mine")
    assert CONFLICT_MESSAGE in response.text
    assert "s3cret" not in response.text
    assert Channel.objects.get().secrets["password"] == "s3cret-2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ada, bob,cy ,", ["ada", "bob", "cy"]),
        ("ada; bob\r\nada\r\n\r\ncy", ["ada", "bob", "cy"]),
        ("Smith, John\nada", ["Smith, John", "ada"]),
        (" , ", []),
    ],
)
def test_agents_are_split_at_commas_unless_one_has_that_name(api, admin, edit_page, text, expected):
    api.send(make_model_step(agent="Smith, John"))
    find_form(edit_page, "Save").submit(admin, agents=text)
    assert Channel.objects.get().agents == expected
