"""A GraphQL block string may hold quotation marks, unless some parser could find fields in it."""

import pytest
from graphql.language.block_string import print_block_string

from egressguard.decrypt.operations.graphql import GraphqlReader
from tests.decrypt.test_operations import UNREADABLE, outcome, start


def read(query):
    return outcome(start(GraphqlReader, "/graphql"), {"query": query})


@pytest.mark.parametrize(
    "text",
    [
        'Fix the "quoted" word',
        'A 5" disk',
        '"Both ends"',
        'Two "" in a row, and an escaped \\" one',
        '{"json": ["a", "b"]}',
        '") { id } deleteRepository(name: "',
        'def f():\n    """Return one."""\n    return 1',
        "C:\\folder\\",
    ],
)
@pytest.mark.parametrize("arguments", ["body: {}", "input: {{body: # comment\n {}}}", "all: [{{body: {}}}]"])
def test_an_argument_may_hold_quotation_marks(text, arguments):
    assert read(f"mutation {{ a({arguments.format(print_block_string(text))}) }}") == ["mutation a"]


@pytest.mark.parametrize(
    "query",
    [
        'mutation { a(b: ["""x"]) hidden(c: ["y"""]) }',
        'mutation { a(b: ["""x"""" ]) hidden(c: [ #"\n ]) }',
        'mutation { a(b: """x\\""") hidden(c: 1) #"""\n) }',
        'mutation { a(b: """x\\""", c: 1) hidden(c: 1 #"""\n) }',
        'mutation { a(b: """x\\""" # comment\n) hidden(c: 1 #"""\n) }',
        'mutation { a(b: {c: """x\\""""}) hidden(c: {d: 1 #"""\n}) }',
    ],
)
def test_a_field_that_another_parser_would_find_is_refused(query):
    assert read(query) == UNREADABLE
