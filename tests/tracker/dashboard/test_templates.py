import pytest
from django.template import Context, Template

from tests.support.templates import fail_on_undefined_template_variables


@pytest.mark.parametrize(
    "source", ["{{ run.missing }}", "{% if run.missing %}{% endif %}", "{% for item in run.missing %}{% endfor %}"]
)
def test_undefined_template_variable_fails_a_test(source):
    with pytest.raises(AssertionError, match="missing"), fail_on_undefined_template_variables():
        Template(source, name="example").render(Context({"run": object()}))
