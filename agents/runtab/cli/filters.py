"""The options that `runtab usage` and `runtab runs` share. Each is sent as the query parameter of the same name."""

from argparse import ArgumentParser


def add_filter_options(parser: ArgumentParser) -> None:
    parser.add_argument("--period", help="today, yesterday, 7d, 30d, 90d, this_month or last_month (default: all time)")
    parser.add_argument("--since", metavar="TIME", help="a date or an ISO 8601 time, by default in the project's zone")
    parser.add_argument("--until", metavar="TIME", help="the end of the range, exclusive")
    parser.add_argument("--agent", help="only this agent")
    parser.add_argument("--model", help="only this model")
    parser.add_argument("--user", help="only this end user")
    parser.add_argument(
        "--tag", action="append", metavar="KEY:VALUE", help="only this tag; repeat it to require several"
    )
