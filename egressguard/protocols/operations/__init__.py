"""Readers that say what a request would do. One for each protocol, all with the interface in `reader`."""

from egressguard.policy.operations import GitRule, GraphqlRule, McpRule, ModelApiRule, OperationRule
from egressguard.protocols.messages import RequestHead
from egressguard.protocols.operations.git import GitReader
from egressguard.protocols.operations.mcp import McpReader
from egressguard.protocols.operations.model_api import ModelApiReader
from egressguard.protocols.operations.reader import Head, Reader

_READERS: dict[type[OperationRule], type[Reader]] = {
    GitRule: GitReader,
    McpRule: McpReader,
    ModelApiRule: ModelApiReader,
}


def reader_for(rule: OperationRule, head: RequestHead, most: int) -> Reader:
    if isinstance(rule, GraphqlRule):
        # Its library is slow to load.
        from egressguard.protocols.operations.graphql import GraphqlReader

        reader: type[Reader] = GraphqlReader
    else:
        reader = _READERS[type(rule)]
    return reader(Head(head.method, head.target.decode(errors="replace"), head.headers), most)
