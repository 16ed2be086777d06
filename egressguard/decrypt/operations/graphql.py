"""GraphQL over HTTP: a GET, a POST of JSON or of the bare query, or a batch.

Every operation in a document counts, whichever `operationName` picks, and so does a field under @skip.
"""

import re
from collections.abc import Iterator
from typing import Any

from graphql import GraphQLError
from graphql.language import Lexer, Source, Token, TokenKind, ast
from graphql.language.parser import Parser

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Reply
from egressguard.decrypt.checkpoints import checkpoint, with_checkpoints
from egressguard.decrypt.operations.documents import folded, only_keys, read_json, read_json_body
from egressguard.decrypt.operations.reader import Fields, Reader, Unreadable, json_reply

_KEYS = ("query", "operationName", "variables", "extensions")
# For all the documents of a request together. The parser is slow.
_MOST_TOKENS = 20_000
_MOST_TEXT = 1024 * 1024
_MOST_LINES = 50_000
# Parsers disagree on whether these end a comment or the document.
_DOUBTFUL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029]|\r(?!\n)")
# An escape in a block string, followed by text that would be valid after the end of an argument.
_ESCAPE_BEFORE_SYNTAX = re.compile(r'\\"{3,5}+[\s,\ufeff]*+\w*+[\s,\ufeff]*+[:#)}]')
_STORED = "a stored query cannot be judged: send the query's text, without a hash"


class GraphqlReader(Reader):
    def operations(self) -> Iterator[Operation]:
        queries = [_query(request) for request in with_checkpoints(self._requests())]
        if sum(map(len, queries)) > _MOST_TEXT or any(query.count("\n") > _MOST_LINES for query in queries):
            raise Unreadable("the query is too long: pass large values as variables")
        tokens = _MOST_TOKENS
        for query in queries:
            document = _parse(query, tokens)
            tokens -= document.token_count
            yield from _operations(document)

    def refusal(self, message: str, fields: Fields) -> Reply:
        # `gh` and other REST-minded clients show only the outer message of a 403.
        return json_reply(fields | {"message": message, "errors": [{"message": message}]})

    def _requests(self) -> list[Any]:
        head = self.head
        if head.method == "GET" and not self.body:
            request: dict[str, Any] = dict(parameters := head.parameters())
            if len(request) < len(parameters):
                raise Unreadable("the URL repeats a parameter")
            if request.get("extensions"):
                request["extensions"] = read_json(request["extensions"].encode())
            return [request]
        if head.method != "POST":
            raise Unreadable("a GraphQL request is a POST, or a GET without a body")
        if head.query:
            raise Unreadable("a GraphQL POST may not have a query in its URL as well")
        if head.media_type() == "application/graphql":
            try:
                return [{"query": self.body.decode()}]
            except ValueError:
                raise Unreadable("the query is not UTF-8") from None
        document = read_json_body(head, self.body)
        return document if isinstance(document, list) and document else [document]


def _query(request: Any) -> str:
    request = only_keys(request, _KEYS, "the GraphQL request")
    extensions = request.get("extensions") or {}
    if not isinstance(extensions, dict):
        raise Unreadable("`extensions` is not a JSON object")
    # Beside a query too: a server may run what the hash names and ignore the text.
    if "persistedquery" in map(folded, extensions):
        raise Unreadable(_STORED)
    if not isinstance(query := request.get("query"), str):
        raise Unreadable("the GraphQL request has no query")
    return query


class _LexerWithCheckpoints(Lexer):
    def read_next_token(self, start: int) -> Token:
        checkpoint()
        return super().read_next_token(start)


def _parse(query: str, most_tokens: int) -> ast.DocumentNode:
    if _DOUBTFUL.search(query):
        raise Unreadable("the query has a control character or an unusual line break")
    try:
        lexer = _LexerWithCheckpoints(Source(query))
        document = Parser(lexer.source, max_tokens=max(most_tokens, 0), lexer=lexer).parse_document()
    except GraphQLError as error:
        raise Unreadable(f"the query cannot be parsed: {quoted(error.message)}") from None
    token = document.loc.start_token if document.loc else None
    after_colon = False
    while token:
        if token.kind is TokenKind.BLOCK_STRING and _could_end_elsewhere(query, token, after_colon):
            raise Unreadable("some parsers would end a block string elsewhere: pass the value as a variable")
        if token.kind is not TokenKind.COMMENT:
            after_colon = token.kind is TokenKind.COLON
        token = token.next
    return document


def _could_end_elsewhere(query: str, string: Token, after_colon: bool) -> bool:
    """Whether a parser could take part of a block string for fields, and still find no syntax error.

    A parser without block strings sees several strings in a row. After an argument's colon that is an error,
    but in a list it is not. A parser without the escape for three quotation marks ends the string there.
    """
    inside = query[string.start + 3 : string.end - 3]
    if after_colon:
        return bool(_ESCAPE_BEFORE_SYNTAX.search(inside))
    return '"' in inside or query.startswith('"', string.end)


def _operations(document: ast.DocumentNode) -> Iterator[Operation]:
    fragments: dict[str, ast.SelectionSetNode] = {}
    changes: list[ast.SelectionSetNode] = []
    for definition in document.definitions:
        if isinstance(definition, ast.FragmentDefinitionNode):
            if definition.name.value in fragments:
                raise Unreadable(f"the fragment {quoted(definition.name.value)} is defined twice")
            fragments[definition.name.value] = definition.selection_set
        elif not isinstance(definition, ast.OperationDefinitionNode):
            raise Unreadable("the query has a definition that is neither an operation nor a fragment")
        elif definition.operation is ast.OperationType.MUTATION:
            changes.append(definition.selection_set)
        else:
            yield Operation(Action(definition.operation.value))
    for name in _fields(changes, fragments):
        yield Operation(Action.QUERY) if name == "__typename" else Operation(Action.MUTATION, name)


def _fields(waiting: list[ast.SelectionSetNode], fragments: dict[str, ast.SelectionSetNode]) -> Iterator[str]:
    """The real names of the top fields. Each fragment is entered once, so a cycle or a bomb costs nothing."""
    entered = set()
    while waiting:
        for selection in waiting.pop().selections:
            if isinstance(selection, ast.FieldNode):
                yield selection.name.value
            elif isinstance(selection, ast.InlineFragmentNode):
                waiting.append(selection.selection_set)
            elif isinstance(selection, ast.FragmentSpreadNode) and selection.name.value not in entered:
                if (name := selection.name.value) not in fragments:
                    raise Unreadable(f"the fragment {quoted(name)} is not defined")
                entered.add(name)
                waiting.append(fragments[name])
