"""The conversation list, and a conversation's page."""

from typing import NamedTuple

from django.http import Http404, HttpResponse
from django.shortcuts import render

from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.query_params import PERIOD_PRESETS, build_agent_filter_context, parse_query_params
from tracker.dashboard.transcript import Message, parse_messages
from tracker.runs.conversations import (
    ConversationSearchParams,
    TurnPageParams,
    find_conversation,
    load_turns,
    search_conversations,
)
from tracker.runs.models import Run


class TurnRow(NamedTuple):
    run: Run
    number: int
    messages: list[Message]
    tools: list[str]


@read_only_view
def conversation_list(request: PageRequest) -> HttpResponse:
    """Show a page of the conversations that match the query string."""
    search = parse_query_params(request, ConversationSearchParams)
    context = {
        **build_agent_filter_context(request, search.agent),
        "search": search,
        "page": search_conversations(request.project_state, search),
        "period_presets": PERIOD_PRESETS,
    }
    return render(request, "dashboard/conversations.html", context)


@read_only_view
def conversation_detail(request: PageRequest) -> HttpResponse:
    """Show the conversation `?name=`, with a page of its turns."""
    conversation = find_conversation(request.project.id, request.GET.get("name", ""))
    if conversation is None:
        raise Http404
    params = parse_query_params(request, TurnPageParams)
    page = load_turns(conversation, params)
    context = {
        "conversation": conversation,
        "params": params,
        "turns": [
            TurnRow(turn.run, turn.number, parse_messages([*turn.input, *turn.output]), turn.run.get_labels("tool"))
            for turn in page.results
        ],
        "next_cursor": page.next,
        "mean_turn_cost_nanos": conversation.cost_nanos // conversation.run_count,
    }
    return render(request, "dashboard/conversation.html", context)
