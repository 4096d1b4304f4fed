"""Template filters that read the rule registry."""

from django import template

from tracker.alerts.rules import get_rule_label

register = template.Library()
register.filter("rule_label", get_rule_label)
