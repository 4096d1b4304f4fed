"""A loopback server with the cost APIs of OpenAI and Anthropic, which bills calls at its own rates."""

import json
import threading
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

ADMIN_KEY = "sk-admin-0123456789abcdef"
BUCKETS_PER_PAGE = 7

# Each token type's label in OpenAI's line items, and its name in Anthropic's cost report.
LABELS_BY_TOKEN_TYPE = {
    "input": ("input", "uncached_input_tokens"),
    "cache_read": ("cached input", "cache_read_input_tokens"),
    "output": ("output", "output_tokens"),
}


class CostApi(ThreadingHTTPServer):
    """`rates` maps a model to its dollars per million tokens of each type."""

    def __init__(self, rates):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rates = rates
        self.tokens_by_day = defaultdict(Counter)
        self.request_count = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def bill_call(self, day, model, **count_by_type):
        self.tokens_by_day[day].update({(model, token_type): count for token_type, count in count_by_type.items()})

    def build_bucket(self, path, start):
        results = []
        for (model, token_type), count in self.tokens_by_day[start.date()].items():
            usd = Decimal(self.rates[model][token_type]) * count / 10**6
            openai_label, anthropic_name = LABELS_BY_TOKEN_TYPE[token_type]
            result_by_path = {
                "/v1/organization/costs": {
                    "amount": {"value": float(usd), "currency": "usd"},
                    "line_item": f"{model}, {openai_label}",
                    "quantity": count,
                    "quantity_unit": "tokens",
                },
                "/v1/organizations/cost_report": {
                    "amount": str(usd * 100),
                    "currency": "USD",
                    "model": model,
                    "token_type": anthropic_name,
                },
                "/v1/organizations/usage_report/messages": {"model": model, anthropic_name: count},
            }
            results.append(result_by_path[path])
        return {"start_time": int(start.timestamp()), "starting_at": start.isoformat(), "results": results}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        key = self.headers["X-Api-Key"] or self.headers["Authorization"].removeprefix("Bearer ")
        if key != ADMIN_KEY:
            return self.send_json(401, {"error": f"Incorrect API key provided: {key}"})
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if start_text := query.get("page") or query.get("starting_at"):
            start = datetime.fromisoformat(start_text)
        else:
            start = datetime.fromtimestamp(int(query["start_time"]), UTC)
        *starts, next_start = (start + timedelta(days=offset) for offset in range(BUCKETS_PER_PAGE + 1))
        now = datetime.now(UTC)
        buckets = [self.server.build_bucket(url.path, start) for start in starts if start <= now]
        return self.send_json(
            200, {"data": buckets, "has_more": next_start <= now, "next_page": next_start.isoformat()}
        )

    def send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
