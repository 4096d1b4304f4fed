"""Translates Python regular expressions to JavaScript, which has no possessive quantifiers and no conditionals.

It walks the tree of the standard library's parser, and raises ValueError for a construct that it does not know.
"""

import importlib
import re
from typing import Any

_parser = importlib.import_module("re._parser")

# A backreference to a group that did not match always succeeds in JavaScript. So a group that a conditional tests is
# followed by a marker group, which captures the preceding text, and the test is whether that text fails to follow
# twice. The length is prime, so that repeated lines do not have it as their period.
_MARKER_LENGTH = 251
_MAX_PREFILTER_REPEATS = 40
_GAP = "\0"
_CHARACTERS_BY_FREQUENCY = 'zqxjkvbpygfwmucldrhsnioate" '  # in ascending order

_ASCII_CATEGORIES = {"DIGIT": r"\d", "SPACE": r" \t-\r", "WORD": r"\w"}
_UNICODE_CATEGORIES = {"DIGIT": r"\p{Nd}", "SPACE": r"\s", "WORD": r"\p{L}\p{N}_"}
_ANCHORS = {"AT_BEGINNING": "^", "AT_BEGINNING_STRING": "^", "AT_END": "$", "AT_END_STRING": "$", "AT_BOUNDARY": r"\b"}


def translate_pattern(pattern: re.Pattern[str], flags: str = "", *, is_anchored: bool = False) -> str:
    """Return a literal for `pattern` with `flags` added. With `is_anchored`, it matches as `fullmatch` does."""
    translator = _Translator(pattern.pattern, pattern.flags)
    source = translator.emit_sequence(translator.tree)
    flags += "i" if pattern.flags & re.IGNORECASE else ""
    flags += "u" if r"\p{" in source else ""
    return f"/{f'^(?:{source})$' if is_anchored else source}/{''.join(sorted(flags))}"


def translate_prefilter(pattern: str) -> str:
    """Return a literal for a pattern in Rust's syntax."""
    translator = _parse_prefilter(pattern)
    return f"/{translator.emit_sequence(translator.tree)}/"


def split_prefilter(pattern: str) -> list[tuple[str, list[str]]]:
    """Return a literal for each alternative of a pattern in Rust's syntax, and the n-grams of which a match has one.

    Each literal also matches at any long repetition, so that a backtracking engine takes linear time.
    """
    translator = _parse_prefilter(pattern)
    [(_, (_, alternatives))] = translator.tree
    return [
        (f"/{translator.emit_bounded_sequence(nodes)}/", sorted(set(map(_select_ngram, _expand_literals(nodes)))))
        for nodes in alternatives
    ]


def _parse_prefilter(pattern: str) -> _Translator:
    return _Translator(pattern.replace("(?i-u:", "(?i:"), re.ASCII)


def _expand_literals(nodes: Any) -> set[str]:
    """Return the lowercase text of each path through `nodes`, with `_GAP` in place of whatever is not a literal."""
    texts = {""}
    for operator, argument in nodes:
        match str(operator):
            case "LITERAL":
                endings = {chr(argument).lower()}
            case "IN" if all(str(item[0]) == "LITERAL" for item in argument):
                endings = {chr(item[1]).lower() for item in argument}
            case "BRANCH":
                endings = set().union(*map(_expand_literals, argument[1]))
            case "SUBPATTERN":
                endings = _expand_literals(argument[3])
            case _:
                endings = {_GAP}
        texts = {text + ending for text in texts for ending in endings}
    return texts


def _select_ngram(text: str) -> str:
    """Return the three consecutive literals of `text` that are rarest in English, or else two.

    URLs are common and their credentials are not, so "@" is preferred to the "://" before it.
    """
    if "@" in text:
        return "@"
    for length in (3, 2):
        ngrams = [text[start : start + length] for start in range(len(text) - length + 1)]
        if literal_ngrams := [ngram for ngram in ngrams if _GAP not in ngram]:
            return min(literal_ngrams, key=lambda ngram: sum(map(_CHARACTERS_BY_FREQUENCY.find, ngram)))
    raise ValueError(f"The prefilter's path {text!r} must have two consecutive literals.")


class _Translator:
    def __init__(self, pattern: str, flags: int) -> None:
        self.tree = _parser.parse(pattern, flags)
        self._categories = _ASCII_CATEGORIES if flags & re.ASCII else _UNICODE_CATEGORIES
        self._names = {number: name for name, number in self.tree.state.groupdict.items()}
        self._tested_names = set(re.findall(r"\(\?\((\w+)\)", pattern))
        self._atomic_count = 0

    def emit_sequence(self, nodes: Any) -> str:
        return "".join(self._emit_node(str(operator), argument) for operator, argument in nodes)

    def emit_bounded_sequence(self, nodes: Any) -> str:
        """Emit `nodes`, which end their pattern, so that a match also ends at any repetition that exceeds the bound."""
        if not nodes:
            return ""
        (operator, argument), *remaining_nodes = nodes
        if str(operator) == "BRANCH" and not remaining_nodes:
            return f"(?:{'|'.join(map(self.emit_bounded_sequence, argument[1]))})"
        remainder = self.emit_bounded_sequence(remaining_nodes)
        if str(operator) == "MAX_REPEAT" and argument[1] == _parser.MAXREPEAT:
            atom = self._emit_atom(argument[2])
            max_count = argument[0] + _MAX_PREFILTER_REPEATS
            if not remainder:
                return f"{atom}{{{argument[0]}}}"
            return f"(?:{atom}{{{max_count}}}|{atom}{{{argument[0]},{max_count}}}{remainder})"
        return self._emit_node(str(operator), argument) + remainder

    def _emit_node(self, operator: str, argument: Any) -> str:
        match operator:
            case "LITERAL":
                return _escape(argument, r"^$\.*+?()[]{}|/")
            case "NOT_LITERAL":
                return f"[^{_escape_in_set(argument)}]"
            case "ANY":
                return r"[^\n]"
            case "IN":
                return self._emit_set(argument)
            case "AT":
                return _ANCHORS[str(argument)]
            case "BRANCH":
                return f"(?:{'|'.join(map(self.emit_sequence, argument[1]))})"
            case "SUBPATTERN":
                return self._emit_group(*argument)
            case "MAX_REPEAT" if argument[:2] == (0, 1) and argument[2].getwidth()[0] == 0:
                return f"(?:{self.emit_sequence(argument[2])}|)"  # `?` would discard the groups of an empty match
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._emit_repeat(*argument) + ("?" if operator == "MIN_REPEAT" else "")
            case "POSSESSIVE_REPEAT":  # a lookahead never backtracks
                self._atomic_count += 1
                name = f"atomic{self._atomic_count}"
                return rf"(?=(?<{name}>{self._emit_repeat(*argument)}))\k<{name}>"
            case "ASSERT" | "ASSERT_NOT":
                direction = "<" if argument[0] < 0 else ""
                return f"(?{direction}{'=' if operator == 'ASSERT' else '!'}{self.emit_sequence(argument[1])})"
            case "FAILURE":
                return "(?!)"
            case "GROUPREF":
                return rf"\k<{self._get_group_name(argument)}>"
            case "GROUPREF_EXISTS":
                repeated_marker = rf"\k<{self._get_group_name(argument[0])}_marker>{{2}}"
                if_matched = self.emit_sequence(argument[1])
                otherwise = self.emit_sequence(argument[2] or ())
                return f"(?:(?!{repeated_marker}){if_matched}|(?={repeated_marker}){otherwise})"
        raise ValueError(f"The operator {operator} has no translation to JavaScript.")

    def _emit_group(self, number: int | None, added_flags: int, removed_flags: int, nodes: Any) -> str:
        if removed_flags or added_flags & ~re.IGNORECASE:
            raise ValueError("A group can only add the flag i.")
        if number is None:
            return f"(?{'i' if added_flags else ''}:{self.emit_sequence(nodes)})"
        name = self._get_group_name(number)
        group = f"(?<{name}>{self.emit_sequence(nodes)})"
        if name in self._tested_names:
            return f"{group}(?<=(?<{name}_marker>[^]{{1,{_MARKER_LENGTH}}}))"
        return group

    def _emit_repeat(self, min_count: int, max_count: int, nodes: Any) -> str:
        counts = f"{min_count},{'' if max_count == _parser.MAXREPEAT else max_count}"
        return self._emit_atom(nodes) + {"0,": "*", "1,": "+", "0,1": "?"}.get(counts, f"{{{counts}}}")

    def _emit_atom(self, nodes: Any) -> str:
        is_atom = len(nodes) == 1 and str(nodes[0][0]) in ("LITERAL", "NOT_LITERAL", "ANY", "IN", "BRANCH")
        return self.emit_sequence(nodes) if is_atom else f"(?:{self.emit_sequence(nodes)})"

    def _emit_set(self, items: Any) -> str:
        members = ""
        complements = []
        for operator, argument in items:
            if str(operator) == "LITERAL":
                members += _escape_in_set(argument)
            elif str(operator) == "RANGE":
                members += "-".join(map(_escape_in_set, argument))
            elif str(operator) == "CATEGORY":
                category = self._categories[str(argument).rpartition("_")[2]]
                if "_NOT_" in str(argument):
                    complements.append(f"[^{category}]")
                else:
                    members += category
        is_negated = str(items[0][0]) == "NEGATE"
        if not complements:
            return f"[{'^' if is_negated else ''}{members}]"
        union = "|".join([*complements, f"[{members}]"] if members else complements)
        return f"(?:(?!{union})[^])" if is_negated else f"(?:{union})"

    def _get_group_name(self, number: int) -> str:
        return str(self._names.get(number, f"group{number}"))


def _escape_in_set(code_point: int) -> str:
    return _escape(code_point, r"^\[]-/")


def _escape(code_point: int, special_characters: str) -> str:
    character = chr(code_point)
    if character in special_characters:
        return f"\\{character}"
    return character if " " <= character <= "~" else f"\\u{code_point:04x}"
