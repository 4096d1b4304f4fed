"""Every page route. `context_processors` selects the current navigation link by the prefix of the route's name."""

from django.urls import include, path

from tracker.dashboard.views import (
    agent,
    alerts,
    api_keys,
    budgets,
    channels,
    controls,
    conversations,
    members,
    overview,
    prices,
    project,
    reconciliation,
    run_comparison,
    run_detail,
    run_list,
    savings,
    spend,
    tools,
)

project_patterns = [
    # Usage
    path("", overview.overview, name="overview"),
    path("connect", overview.connect_instructions, name="connect"),
    path("first-run", overview.first_run_poll, name="first_run"),
    path("agent", agent.agent_detail, name="agent"),
    path("spend", spend.spend_report, name="spend"),
    path("agents", spend.name_list, {"field": "agent"}, name="spend_agents"),
    path("models", spend.name_list, {"field": "model"}, name="spend_models"),
    path("users", spend.name_list, {"field": "user"}, name="spend_users"),
    path("runs", run_list.run_list, name="runs"),
    path("runs/<trace_id>", run_detail.run_detail, name="run"),
    path("runs/<trace_id>/steps/<span_id>", run_detail.step_detail, name="run_step"),
    path("runs/<trace_id>/steps/<span_id>/prompt", run_detail.step_prompt, name="run_prompt"),
    path("runs/<trace_id>/compare", run_comparison.run_comparison, name="run_comparison"),
    path("conversations", conversations.conversation_list, name="conversations"),
    path("conversation", conversations.conversation_detail, name="conversation"),
    path("tools", tools.tool_list_or_detail, name="tools"),
    path("savings", savings.savings_list, name="savings"),
    # Budgets and controls
    path("budgets", budgets.budget_list, name="budgets"),
    path("budgets/new", budgets.budget_edit, name="budget_new"),
    path("budgets/advice", budgets.budget_limit_suggestion, name="budget_limit_suggestion"),
    path("budgets/<int:budget_id>", budgets.budget_detail, name="budget"),
    path("budgets/<int:budget_id>/edit", budgets.budget_edit, name="budget_edit"),
    path("budgets/<int:budget_id>/delete", budgets.budget_delete, name="budget_delete"),
    path("approvals/<int:approval_id>", controls.approval_detail, name="approval"),
    path("approvals/<int:approval_id>/undo", controls.approval_undo, name="approval_undo"),
    path("runs/<slug:trace_id>/stop", controls.run_stop, name="run_stop"),
    path("agent/control", controls.agent_control, name="agent_control"),
    # Alerts
    path("alerts", alerts.alert_list, name="alerts"),
    path("alerts/acknowledge", alerts.alert_acknowledge_all, name="alerts_acknowledge"),
    path("alerts/<int:alert_id>", alerts.alert_detail, name="alert"),
    path("alerts/<int:alert_id>/acknowledge", alerts.alert_acknowledge, name="alert_acknowledge"),
    path("alerts/<int:alert_id>/mute", alerts.alert_mute, name="alert_mute"),
    path("alerts/mutes/<int:mute_id>/end", alerts.alert_unmute, name="alert_unmute"),
    path("alerts/rules", alerts.rule_settings, name="alert_rules"),
    path("alerts/log", alerts.message_list, name="alert_log"),
    path("alerts/log/<int:message_id>/retry", alerts.message_retry, name="alert_retry"),
    # Settings
    path("settings", project.project_edit, name="settings"),
    path("settings/retention", project.retention_edit, name="settings_retention"),
    path("settings/erase", project.content_erase, name="settings_erase"),
    path("members", members.member_list, name="members"),
    path("members/<int:member_id>/role", members.member_change_role, name="member_role"),
    path("members/<int:member_id>/reset", members.member_reset_password, name="member_reset"),
    path("members/<int:member_id>/remove", members.member_remove, name="member_remove"),
    path("keys", api_keys.key_list, name="keys"),
    path("keys/<int:key_id>/revoke", api_keys.key_revoke, name="key_revoke"),
    path("channels", channels.channel_list, name="channels"),
    path("channels/new/<slug:kind>", channels.channel_create, name="channel_new"),
    path("channels/<int:channel_id>", channels.channel_edit, name="channel"),
    path("channels/<int:channel_id>/test", channels.channel_send_test, name="channel_test"),
    path("channels/<int:channel_id>/delete", channels.channel_delete, name="channel_delete"),
    path("prices", prices.price_rule_list, name="prices"),
    path("prices/reprice", prices.history_reprice, name="prices_reprice"),
    path("prices/<int:rule_id>/delete", prices.price_rule_delete, name="price_delete"),
    path("reconciliation", reconciliation.reconciliation_detail, name="reconciliation"),
    path(
        "reconciliation/<int:account_id>/delete", reconciliation.provider_account_delete, name="reconciliation_delete"
    ),
]

urlpatterns = [
    path("", overview.home, name="home"),
    path("p/<int:project_id>/", include(project_patterns)),
]
