import pytest

from runtab.tools import collect_tools, tool


@tool
def search(query: str): ...


def book(city: str): ...


def test_tools_are_collected_from_objects_lists_and_toolboxes():
    class Shop:
        stock = 4

        @property
        def failing_property(self):
            raise AssertionError

        @tool
        def count(self, item: str):
            return self.stock

        @staticmethod
        @tool
        def get_hours(): ...

        def helper(self): ...

    tools = collect_tools(Shop(), [book], collect_tools(search))
    assert [collected.name for collected in tools] == ["count", "get_hours", "book", "search"]
    assert tools.call("count", {"item": "tea"}).value == 4
    with pytest.raises(TypeError, match="from an instance"):
        collect_tools(Shop).schemas("openai")


@pytest.mark.parametrize("name", ["two words", "9lives", "dotted.name", "naïve", "x" * 65, "line\n"])
def test_invalid_tool_name_is_rejected(name):
    with pytest.raises(ValueError, match="cannot be a tool's name"):
        collect_tools(tool(book, name=name))


def test_duplicate_tool_name_is_rejected():
    with pytest.raises(ValueError, match="Two tools are named 'search'"):
        collect_tools(search, tool(book, name="search"))


def test_source_that_is_not_a_tool_is_rejected():
    with pytest.raises(TypeError, match="Expected a function"):
        collect_tools("search")


def test_unknown_provider_name_is_rejected():
    with pytest.raises(ValueError, match="Use one of: openai, "):
        collect_tools(search).schemas("OpenAI")


def test_more_than_twenty_tools_emit_warning(recwarn):
    tools = [tool(book, name=f"book_{number}") for number in range(21)]
    collect_tools(tools[:20])
    assert not recwarn
    with pytest.warns(UserWarning, match="21 tools"):
        collect_tools(tools)
